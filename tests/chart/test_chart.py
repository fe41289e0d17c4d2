import subprocess

import pytest

from octavo import _flags
from octavo._cli import COMMANDS
from tests.chart.rendering import CHART, KEYS, ROOT, command_line, container, pod, render, template, tool, workload

SERVICES = ("api", "engine", "worker", "scaler")


def settings(objects, service, index=0):
    """What the real command makes of its pod's command line."""
    return _flags.from_arguments(COMMANDS[service].settings, service, "", command_line(objects, service, index))


def variables(objects, service):
    return {item["name"]: item.get("value") or item["valueFrom"] for item in container(objects, service)["env"]}


def volumes(objects, service):
    """By where they are mounted."""
    named = {volume["name"]: volume for volume in pod(objects, service)["volumes"]}
    return {mount["mountPath"]: named.get(mount["name"]) for mount in container(objects, service)["volumeMounts"]}


def test_helm_lint():
    command = [tool("helm"), "lint", "--strict", "--kube-version", "1.31.0", CHART, "-f", ROOT / "k8s/values/cpu.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_by_default_it_needs_no_custom_resource_and_no_metrics_adapter():
    assert {name.split("/")[0] for name in render()} == {
        *("Deployment", "StatefulSet", "Service", "Secret", "Pod", "PodDisruptionBudget", "NetworkPolicy"),
        *("ServiceAccount", "Role", "RoleBinding"),
    }


@pytest.mark.parametrize("service", SERVICES)
def test_pods_are_restricted_probed_and_given_time_to_drain(service):
    objects = render()
    spec, main = pod(objects, service), container(objects, service)
    assert spec["enableServiceLinks"] is False
    assert spec["securityContext"]["runAsNonRoot"]
    assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert main["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert all(step["securityContext"] == main["securityContext"] for step in spec.get("initContainers", ()))
    assert ("serviceAccountName" in spec) == spec.get("automountServiceAccountToken", True)
    assert all(main[f"{kind}Probe"]["timeoutSeconds"] > 1 for kind in ("startup", "liveness", "readiness"))
    assert "/tmp" in volumes(objects, service)
    if service != "scaler":
        sleep = main.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        assert spec["terminationGracePeriodSeconds"] == sleep + settings(objects, service).shutdown_timeout + 10


def test_the_commands_take_their_flags_and_find_each_other():
    objects = render()
    api, engine, worker = (settings(objects, service) for service in ("api", "engine", "worker"))
    assert (api.model, worker.model, engine.served_model_name) == ("org/model", "org/model", ["org/model"])
    assert objects[f"Service/{api.engine_service}"]["spec"]["ports"][0]["name"] == "grpc"
    assert engine.worker_address == "octavo-worker-0.octavo-worker:8002"
    assert all(settings(objects, service).dual_stack for service in SERVICES)
    assert (worker.worker_address, worker.device) == ("0.0.0.0:8002", "cuda")
    selected = dict(term.split("=") for term in settings(objects, "scaler").selector.split(","))
    for service in ("engine", "worker"):
        for item in (workload(objects, service), workload(objects, service)["spec"]["template"]):
            assert selected.items() <= item["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("worker", "flag"),
    [
        ({}, False),
        ({"flags": {"cpu_bfloat16": True}}, True),
        ({"env": [{"name": "OCTAVO_CPU_BFLOAT16", "value": "true"}]}, None),
    ],
)
def test_bfloat16_products_are_off_unless_they_are_asked_for(worker, flag):
    assert settings(render(device="cpu", worker=worker), "worker").cpu_bfloat16 is flag


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ({}, ["--hold-timeout=600"]),
        ({"scaleToZero": {"enabled": True}}, ["--hold-timeout=3600"]),
        ({"api": {"flags": {"hold_timeout": 5}}}, ["--hold-timeout=5"]),
        ({"api": {"env": [{"name": "OCTAVO_HOLD_TIMEOUT", "value": "5"}]}}, []),
    ],
)
def test_requests_wait_out_a_model_load(values, flags):
    assert [word for word in command_line(render(**values), "api") if "hold-timeout" in word] == flags


def test_flags_pass_through_in_any_type():
    chat_template = "{{ messages }} costs $$ and $(POD_IP)\nline two"
    objects = render(
        api={"flags": {"served_model_name": ["a", "b"], "chat-template": chat_template, "shutdown_timeout": 7.5}},
        engine={"flags": {"enable-prefix-caching": False, "shutdown-timeout": 0}},
        worker={"flags": {"kv-cache-memory-bytes": 4000000000, "gpu-memory-utilization": 0.85, "enforce-eager": True}},
        scaler={"flags": {"log-level": None}},
    )
    api, engine, worker, scaler = (settings(objects, service) for service in SERVICES)
    assert (api.served_model_name, api.chat_template, api.shutdown_timeout) == (["a", "b"], chat_template, 7.5)
    assert (engine.enable_prefix_caching, engine.served_model_name) == (False, ["a"])
    assert (worker.kv_cache_memory_bytes, worker.gpu_memory_utilization, worker.enforce_eager) == (4e9, 0.85, True)
    assert scaler.log_level == "info"
    assert [pod(objects, service)["terminationGracePeriodSeconds"] for service in ("api", "engine")] == [23, 10]


def test_a_replica_over_nodes():
    objects = render(tensorParallelSize=12, nodesPerReplica=3)
    assert settings(objects, "engine", 2).worker_address == "octavo-worker-6.octavo-worker:8002"
    group = [settings(objects, "worker", index) for index in (6, 7, 8)]
    leader = "octavo-worker-6.octavo-worker"
    assert [(node.node_rank, node.master_addr) for node in group] == [(0, "192.0.2.7"), (1, leader), (2, leader)]
    assert (group[0].nnodes, group[0].tensor_parallel_size) == (3, 12)
    workers = workload(objects, "worker")
    assert workers["metadata"]["annotations"]["octavo/nodes-per-replica"] == "3"
    assert (workers["spec"]["podManagementPolicy"], workers["spec"]["updateStrategy"]["type"]) == (
        "Parallel",
        "OnDelete",
    )
    assert objects["Service/octavo-worker"]["spec"]["publishNotReadyAddresses"]


@pytest.mark.parametrize(("file", "gpus"), [("cpu", None), ("gpu-1", 1), ("gpu-8", 8), ("two-nodes", 8)])
def test_gpu_requests_follow_from_the_values_files(file, gpus):
    objects = render("-f", ROOT / f"k8s/values/{file}.yaml")
    worker = container(objects, "worker")
    assert [worker["resources"][kind].get("nvidia.com/gpu") for kind in ("requests", "limits")] == [gpus, gpus]
    assert f"octavo-worker-{settings(objects, 'worker').device}:" in worker["image"]
    assert ("cuda" in worker["image"]) == bool(gpus) == ("volumeClaimTemplates" in workload(objects, "worker")["spec"])
    assert volumes(objects, "worker")["/dev/shm"]["emptyDir"]["medium"] == "Memory"


@pytest.mark.parametrize(("key", "value"), [("persistentVolumeClaim", "weights"), ("hostPath", "/models")])
def test_a_model_on_a_volume_keeps_its_name(key, value):
    objects = render(model={"name": "mine", key: value, "subPath": "v2"})
    for service in ("api", "worker"):
        assert value in volumes(objects, service)[settings(objects, service).model][key].values()
        (mount,) = (mount for mount in container(objects, service)["volumeMounts"] if mount["name"] == "model")
        assert mount["subPath"] == "v2"
    assert settings(objects, "api").served_model_name == ["mine"]
    assert list(volumes(objects, "engine")) == ["/tmp", "/tls/link"]


def test_existing_secrets_reach_only_those_who_need_them():
    objects = render(secrets={name: {"name": name.lower()} for name in ("link", "apiKey", "hubToken")})
    assert not any(name.startswith("Secret/") for name in objects)
    given = {
        service: {
            name: v["secretKeyRef"]["name"] for name, v in variables(objects, service).items() if "secretKeyRef" in v
        }
        for service in SERVICES
    }
    link, token = {"OCTAVO_LINK_SECRET": "link"}, {"HF_TOKEN": "hubtoken"}
    assert given == {
        "api": link | token | {"OCTAVO_API_KEY": "apikey"},
        "engine": link,
        "worker": link | token,
        "scaler": {},
    }


def test_only_a_change_to_the_workers_restarts_them_and_it_rolls_the_engines_too():
    def changed(**values):
        pairs = {service: (workload(render(), service), workload(render(**values), service)) for service in SERVICES}
        return {service for service, (old, new) in pairs.items() if old["spec"]["template"] != new["spec"]["template"]}

    assert changed(replicas=3) == set()
    assert changed(engine={"image": "example.test/engine@sha256:00"}) == {"engine"}
    assert changed(worker={"flags": {"block-size": 32}}) == {"engine", "worker"}


def test_an_autoscaled_count_is_left_to_the_autoscaler():
    assert [workload(render(replicas=0), service)["spec"].get("replicas") for service in SERVICES] == [2, 0, None, 1]
    objects = render(autoscaling={"enabled": True, "targetRequestsInFlight": 9}, api={"autoscaling": {"enabled": True}})
    assert [workload(objects, service)["spec"].get("replicas") for service in SERVICES] == [None, None, None, 1]
    engines, gateways = (objects[f"HorizontalPodAutoscaler/octavo-{name}"]["spec"] for name in ("replicas", "api"))
    assert engines["scaleTargetRef"]["name"] == "octavo-engine"
    assert engines["metrics"][0]["pods"]["target"]["averageValue"] == "9"
    assert gateways["metrics"][0]["resource"]["name"] == "cpu"


def test_keda_and_the_pod_monitor():
    keda = {"enabled": True, "prometheusAddress": "http://prometheus:9090"}
    objects = render(autoscaling={"enabled": True, "keda": keda}, podMonitor={"enabled": True, "labels": {"a": "b"}})
    assert not any(name.startswith("Horizontal") for name in objects)
    assert "replicas" not in workload(objects, "engine")["spec"]
    assert objects["ScaledObject/octavo-engine"]["spec"]["triggers"][0]["metadata"]["threshold"] == "32"
    monitor = objects["PodMonitor/octavo-metrics"]
    assert monitor["metadata"]["labels"]["a"] == "b"
    scraped = {endpoint["port"] for endpoint in monitor["spec"]["podMetricsEndpoints"]}
    assert all(len(scraped & {port["name"] for port in container(objects, s)["ports"]}) == 1 for s in SERVICES)


def test_the_ingress_has_tls_and_no_route_to_the_metrics():
    values = {"enabled": True, "host": "llm.example.test", "tlsSecret": "tls"}
    ingress = render(ingress=values, secrets=KEYS)["Ingress/octavo-api"]
    assert ingress["spec"]["tls"] == [{"hosts": ["llm.example.test"], "secretName": "tls"}]
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    paths = [route["path"] for route in ingress["spec"]["rules"][0]["http"]["paths"]]
    assert "/v1" in paths and not any("/metrics".startswith(path) for path in paths)


@pytest.mark.parametrize(
    ("target", "port", "sources"),
    [
        ("api", 8000, {"anyone"}),
        ("engine", 8001, {"api"}),
        ("engine", 8003, {"api"}),
        ("worker", 8002, {"engine", "worker"}),
        ("worker", 29501, {"worker"}),
        ("engine", 9090, {"anyone"}),
    ],
)
def test_who_may_reach_whom(target, port, sources):
    rules = render()[f"NetworkPolicy/octavo-{target}"]["spec"]["ingress"]
    open_rules = [rule for rule in rules if {"port": port} in rule.get("ports", [{"port": port}])]
    peers = [peer for rule in open_rules for peer in rule.get("from", [None])]
    labels = [peer["podSelector"]["matchLabels"] if peer else {} for peer in peers]
    assert {label.get("app.kubernetes.io/component", "anyone") for label in labels} == sources


def test_pod_settings_pass_through_and_engines_may_follow_their_workers():
    taint, zone = {"key": "pool", "operator": "Exists"}, {"nodeAffinity": {"some": "terms"}}
    objects = render(
        image={"registry": "example.test/team/", "tag": 20260101, "pullSecrets": ["pull"]},
        engine={"affinity": zone, "podLabels": {"app.kubernetes.io/component": "mine", "team": "a"}},
        worker={
            "tolerations": [taint],
            "runtimeClassName": "nvidia",
            "nodeSelector": {"gpu": "h100"},
            "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
            "resources": {"limits": {"rdma/hca": 1}},
            "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
            "volumes": [{"name": "extra", "emptyDir": {}}],
            "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
            "startupTimeoutSeconds": 7200,
        },
    )
    engine, worker, main = pod(objects, "engine"), pod(objects, "worker"), container(objects, "worker")
    assert (worker["runtimeClassName"], worker["nodeSelector"]) == ("nvidia", {"gpu": "h100"})
    assert (main["image"], worker["imagePullSecrets"]) == (
        "example.test/team/octavo-worker-cuda:20260101",
        [{"name": "pull"}],
    )
    assert main["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/hca": 1}
    assert main["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert main["startupProbe"]["failureThreshold"] * main["startupProbe"]["periodSeconds"] == 7200
    assert variables(objects, "worker")["NCCL_DEBUG"] == "INFO" and volumes(objects, "worker")["/extra"]
    assert engine["tolerations"] == worker["tolerations"] and taint in engine["tolerations"]
    assert set(engine["affinity"]) == {"nodeAffinity", "podAffinity"}
    labels = workload(objects, "engine")["spec"]["template"]["metadata"]["labels"]
    assert (labels["app.kubernetes.io/component"], labels["team"]) == ("engine", "a")


def test_long_and_odd_release_names_stay_valid_and_apart():
    names = [
        name.split("/")[1]
        for release in ("3.1-" + "x" * 48 + "a", "3.1-" + "x" * 48 + "b")
        for name in render(release=release)
        if name.startswith("StatefulSet/")
    ]
    assert len(set(names)) == 4
    assert all(len(name) <= 52 and name[0].isalpha() and "." not in name for name in names)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model": {}}, "model.name is required"),
        ({"tensorParalelSize": 2}, "tensorParalelSize"),
        ({"worker": {"resources": {"limts": {}}}}, "limts"),
        ({"autoscaling": {"behavior": {"scaleDown": {"stabilizationWindow": 1}}}}, "stabilizationWindow"),
        ({"device": "gpu"}, "device"),
        ({"nodesPerReplica": 0}, "nodesPerReplica"),
        (
            {"tensorParallelSize": 8, "nodesPerReplica": 3},
            "tensorParallelSize 8 does not divide over nodesPerReplica 3",
        ),
        ({"worker": {"flags": {"tensor_parallel_size": 2}}}, "use the value tensorParallelSize"),
        ({"api": {"flags": {"api-key": "hush"}}}, "use the value secrets.apiKey"),
        ({"engine": {"flags": {"worker-address": "x:1"}}}, "engine.flags.worker-address"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "follows from tensorParallelSize"),
        ({"model": {"name": "m", "hostPath": "/m", "persistentVolumeClaim": "m"}}, "not both"),
        ({"worker": {"cache": {"size": "1Gi", "hostPath": "/c"}}}, "worker.cache.size"),
        ({"autoscaling": {"minReplicas": 5}}, "autoscaling.minReplicas 5 is above"),
        ({"autoscaling": {"keda": {"enabled": True}}}, "prometheusAddress"),
    ],
)
def test_mistakes_are_named(values, words):
    done = template(**values)
    assert done.returncode != 0 and words in done.stderr, done.stderr


def test_adapters_reach_gateways_and_workers():
    modules = {"sql": "org/sql", "poems": "/adapters/poems"}
    objects = render(lora={"modules": modules, "persistentVolumeClaim": "tuned"})
    for service in ("api", "worker"):
        assert settings(objects, service).adapter_sources == modules
        assert volumes(objects, service)["/adapters"]["persistentVolumeClaim"]["claimName"] == "tuned"


def test_a_trainer_gets_its_routes_its_folder_and_a_key_of_its_own():
    trainer = {"enabled": True, "persistentVolumeClaim": "runs", "mountPath": "/runs", "lora": True}
    objects = render(trainer=trainer, secrets={"adminKey": {"name": "llm"}})
    gateway = settings(objects, "api")
    assert (gateway.enable_trainer_routes, gateway.trainer_dirs) == (True, ["/runs"])
    assert variables(objects, "api")["OCTAVO_ADMIN_KEY"] == {"secretKeyRef": {"name": "llm", "key": "admin-key"}}
    assert "OCTAVO_ADMIN_KEY" not in variables(objects, "worker")
    for service in ("api", "worker"):
        assert settings(objects, service).enable_lora
        assert volumes(objects, service)["/runs"]["persistentVolumeClaim"] == {"claimName": "runs", "readOnly": True}
    assert "trainer.enabled needs secrets.adminKey.name" in template(trainer=trainer).stderr
    assert not settings(render(trainer=None, secrets={"adminKey": None}), "api").enable_trainer_routes
