"""Several models in one release."""

import json

import pytest

from octavo._settings import PROCESS_FIELDS
from octavo_api.settings import ModelSettings
from tests.chart.rendering import (
    ROOT,
    container,
    model_settings,
    models_file,
    pod,
    render,
    settings,
    template,
    volumes,
    workload,
)

KEDA = {"keda": {"enabled": True, "prometheusAddress": "http://p"}}
SECRETS = {"hubToken": {"name": "llm"}, "link": {"name": "llm"}}
EMBEDDER = {
    "model": {"name": "org/Embed_v1.5"},
    "device": "cpu",
    "autoscaling": {"enabled": True, "minReplicas": 2},
    "scaleToZero": {"enabled": True, "quietSeconds": 60},
    "worker": {"startupTimeoutSeconds": 900},
}
BIG = {
    "id": "big",
    "model": {"name": "org/large", "revision": "abc"},
    "lora": {"modules": {"sql": "org/sql"}},
    "tensorParallelSize": 4,
    "nodesPerReplica": 2,
    "autoscaling": KEDA,
    "scaleToZero": {"enabled": True},
}


def three(**values):
    return render(models=[EMBEDDER, BIG], secrets=SECRETS, **values)


def on_claim(name, **values):
    return {"model": {"name": name, "persistentVolumeClaim": "weights", "subPath": name}} | values


def pod_templates(objects):
    return {name: item["spec"]["template"] for name, item in objects.items() if "template" in item.get("spec", ())}


def test_each_model_has_its_own_replicas_and_the_gateways_find_them():
    objects = three(aliases={"chat": {"org/model": 0.9, "org/large": 0.1}, "big": "org/large"})
    first, embedder, big = model_settings(objects)
    assert [each.served_model_name for each in (first, embedder, big)] == [
        ["org/model"],
        ["org/Embed_v1.5"],
        ["org/large"],
    ]
    assert [each.engine_service for each in (first, embedder, big)] == [
        *("octavo-engine", "octavo-embed-v1-5-engine", "octavo-big-engine")
    ]
    assert [(each.scale_to_zero, each.hold_timeout) for each in (first, embedder)] == [(False, 600), (True, 900)]
    assert (big.revision, big.adapter_sources, first.revision) == ("abc", {"sql": "org/sql"}, None)
    assert models_file(objects)["aliases"] == {"chat": {"org/model": 0.9, "org/large": 0.1}, "big": "org/large"}
    assert settings(objects, "big-engine", 1).worker_address == "octavo-big-worker-2.octavo-big-worker:8002"
    assert settings(objects, "big-worker", 3).master_addr == "octavo-big-worker-2.octavo-big-worker"
    assert "worker-cpu" in container(objects, "embed-v1-5-worker")["image"]
    assert pod(objects, "big-engine")["initContainers"][0]["args"][1] == big.link_server_name
    assert objects["Pod/octavo-test"]["spec"]["containers"][0]["args"][1:] == [
        "org/model",
        "org/Embed_v1.5",
        "org/large",
    ]


def test_gateways_may_read_their_own_config_map_and_no_other():
    objects = three()
    (rule,) = (rule for rule in objects["Role/octavo-api"]["rules"] if "configmaps" in rule["resources"])
    assert (rule["resourceNames"], rule["verbs"]) == (["octavo-models"], ["list", "watch"])
    assert settings(objects, "api").models_file.startswith("configmap:octavo-models/")


def test_each_model_scales_by_its_own_load():
    objects = three()
    hpa = objects["HorizontalPodAutoscaler/octavo-embed-v1-5-replicas"]["spec"]
    assert (hpa["scaleTargetRef"]["name"], hpa["minReplicas"], hpa["maxReplicas"]) == ("octavo-embed-v1-5-engine", 2, 4)
    assert workload(objects, "embed-v1-5-engine")["metadata"]["annotations"] == {
        "octavo/model-name": "org/Embed_v1.5",
        "octavo/scale-to-zero-after": "60",
        "octavo/wake-replicas": "2",
    }
    load, idle = (each["metadata"]["query"] for each in objects["ScaledObject/octavo-big-engine"]["spec"]["triggers"])
    assert 'pod=~"octavo-big-engine-[0-9]+"' in load
    assert 'model_name="org/large"' in idle
    (rule,) = (rule for rule in objects["Role/octavo-scaler"]["rules"] if rule["resources"] == ["statefulsets/scale"])
    assert set(rule["resourceNames"]) == {
        *("octavo-worker", "octavo-big-worker", "octavo-embed-v1-5-worker", "octavo-embed-v1-5-engine")
    }


def test_no_selector_reaches_the_pods_of_two_models():
    def models_of(selector):
        def matches(labels):
            terms = selector.get("matchExpressions", ())
            has_labels = selector.get("matchLabels", selector).items() <= labels.items()
            return has_labels and all(labels[term["key"]] in term["values"] for term in terms)

        return {
            name.split("/")[1].rpartition("-")[0] for name, pod in pods.items() if matches(pod["metadata"]["labels"])
        }

    objects = three()
    pods = pod_templates(objects)
    for name, item in objects.items():
        if selector := item.get("spec", {}).get("selector") or item.get("spec", {}).get("podSelector"):
            assert models_of(selector) == {name.split("/")[1].rpartition("-")[0]}, name
    for rule in objects["NetworkPolicy/octavo-big-worker"]["spec"]["ingress"]:
        assert all(models_of(peer["podSelector"]) == {"octavo-big"} for peer in rule.get("from", ()))
    assert {"PodDisruptionBudget/octavo-big-replicas", "NetworkPolicy/octavo-big-engine"} <= objects.keys()


@pytest.mark.parametrize(
    ("fewer", "more"),
    [
        ({}, {"models": [EMBEDDER, BIG]}),
        ({"model": {}, "models": [BIG]}, {"models": [EMBEDDER, BIG]}),
        (
            {"model": {}, "models": [on_claim("b")]},
            {"model": {}, "models": [on_claim("a"), BIG, on_claim("b")], "aliases": {"c": {"a": 1, "b": 1}}},
        ),
    ],
)
def test_adding_or_removing_a_model_changes_no_other_pod(fewer, more):
    fewer, more = (pod_templates(render(secrets=SECRETS, **values)) for values in (fewer, more))
    assert len(fewer) < len(more)
    assert fewer == {name: more[name] for name in fewer}


def test_the_first_model_can_move_into_the_list():
    own = {
        "model": {"name": "m", "hostPath": "/m"},
        "lora": {"modules": {"a": "/adapters/a"}, "persistentVolumeClaim": "c"},
    }
    worker = {"worker": {"flags": {"max-model-len": 99}}}
    listed = render(model={}, models=[{"id": ""} | own | worker], secrets=SECRETS)
    assert listed == render(**own, **worker, secrets=SECRETS)


def test_an_entry_overrides_the_releases_values_and_inherits_no_name():
    entry = {
        "model": {"name": "b"},
        "replicas": 0,
        "scaleToZero": {"enabled": False},
        "trainer": {"lora": False},
        "api": {"flags": {"max_logprobs": 3}},
        "worker": {"flags": {"max-model-len": None, "enforce-eager": False, "block_size": 32}, "nodeSelector": {}},
    }
    objects = render(
        model={"name": "a", "revision": "abc"},
        models=[entry],
        lora={"modules": {"sql": "org/sql"}},
        scaleToZero={"enabled": True},
        trainer={"enabled": True, "lora": True},
        api={
            "allowUnauthenticated": True,
            "flags": {"served-model-name": "mine", "chat-template": "{{ 1 }}", "seed": 5},
        },
        worker={
            "flags": {"max_model_len": 99, "enforce-eager": True, "block-size": 16, "max-num-seqs": 7},
            "nodeSelector": {"gpu": "h100"},
        },
    )
    first, second = model_settings(objects)
    assert (first.served_model_name, first.chat_template, first.max_logprobs) == (["mine"], "{{ 1 }}", 20)
    assert (second.served_model_name, second.chat_template, second.max_logprobs, second.seed) == (["b"], "", 3, 5)
    assert (second.revision, second.enable_lora, second.scale_to_zero) == (None, False, False)
    worker = settings(objects, "b-worker")
    assert (worker.max_model_len, worker.enforce_eager, worker.block_size, worker.max_num_seqs) == (None, False, 32, 7)
    assert (worker.revision, worker.enable_lora, settings(objects, "worker").max_model_len) == (None, False, 99)
    assert "nodeSelector" not in pod(objects, "b-worker")
    assert workload(objects, "b-engine")["spec"]["replicas"] == 0


def test_an_entry_inherits_no_name_from_the_engine_or_the_worker():
    engine, worker = {"served-model-name": "mine"}, {"lora-modules": ["sql=org/sql"], "enable-lora": True}
    objects = render(models=[named("b")], secrets=SECRETS, engine={"flags": engine}, worker={"flags": worker})
    assert (settings(objects, "worker").lora_modules, settings(objects, "b-worker").lora_modules) == (
        ["sql=org/sql"],
        [],
    )
    names = [settings(objects, name).served_model_name for name in ("engine", "b-engine")]
    assert names == [["mine"], ["b"]]


def test_the_gateway_and_the_worker_join_an_entrys_dotted_flags_alike():
    def overriding(key):
        return {service: {"flags": {f"hf-overrides.{key}": 1}} for service in ("api", "worker")}

    objects = render(models=[named("b", **overriding("y"))], secrets=SECRETS, **overriding("x"))
    assert model_settings(objects)[1].hf_overrides == settings(objects, "b-worker").hf_overrides == {"x": 1, "y": 1}


def test_an_empty_section_changes_nothing():
    values = {"api": {"flags": {"hold-timeout": 5}}, "scaleToZero": {"enabled": True}, "secrets": SECRETS}
    empty = {"worker": {}, "autoscaling": {}, "api": {"flags": {}}}
    assert render(models=[named("b", **empty)], **values) == render(models=[named("b")], **values)


def test_gateways_mount_each_volume_once_and_agree_with_the_workers_on_adapters():
    lora = {"modules": {"sql": "/adapters/sql"}, "persistentVolumeClaim": "tuned"}
    objects = render(**on_claim("a"), models=[on_claim("b", lora=lora), {"model": {"name": "c", "hostPath": "/m/c/"}}])
    a, b, c = model_settings(objects)
    assert (a.model, b.model, c.model) == ("/model", "/claims/weights/b", "/host/m/c")
    mounted = volumes(objects, "api")
    assert mounted["/model"] is mounted["/claims/weights"]
    assert mounted["/host/m/c"]["hostPath"]["path"] == "/m/c/"
    assert mounted["/host/m/c"]["name"] in str(workload(objects, "api")["spec"]["template"]["metadata"]["annotations"])
    assert b.adapter_sources == settings(objects, "b-worker").adapter_sources == {"sql": "/claims/tuned/sql"}
    assert volumes(objects, "b-worker")["/claims/tuned"] == mounted["/claims/tuned"]
    assert "/host/m/c" not in volumes(objects, "b-worker")


def test_a_handover_holds_half_of_each_models_replicas():
    objects = render(replicas=3, models=[{"model": {"name": "b"}, "replicas": 1}], forceHandover=True)
    holds = [workload(objects, name)["spec"]["updateStrategy"]["rollingUpdate"] for name in ("engine", "b-engine")]
    assert holds == [{"partition": 2}, {"partition": 1}]
    assert '"resourceNames": ["octavo-engine", "octavo-b-engine"]' in json.dumps(objects["Role/octavo-scaler"])


def test_long_and_odd_names_stay_valid_and_apart():
    names = ["x" * 45 + "a", "x" * 45 + "b", "org/模型", 'a "b" $(c)']
    objects = render(release="r" * 53, models=[{"model": {"name": name}} for name in names])
    sets = [name.split("/")[1] for name in objects if name.startswith("StatefulSet/")]
    assert len(sets) == 10
    assert all(len(name) <= 52 and name.isascii() and name.replace("-", "").isalnum() for name in sets)


def test_the_values_file_for_rag():
    objects = render("-f", ROOT / "k8s/values/rag.yaml")
    assert [settings(objects, f"{name}-worker").device for name in ("chat", "embed", "rerank")] == [
        "cuda",
        "cpu",
        "cpu",
    ]


def named(name, **values):
    return {"model": {"name": name}} | values


def test_the_chart_knows_which_of_the_gateways_flags_are_a_models():
    refusal = template(models=[named("b", api={"flags": {"root-path": "c"}})]).stderr
    listed = refusal.partition("may have: ")[2].splitlines()[0].replace("-", "_").split(", ")
    the_charts = {"model", "revision", "engine_address", "engine_service", "scale_to_zero"}
    the_charts |= {"hf_token", "link_secret", "link_ca_certs"}
    assert set(listed) == ModelSettings.model_fields.keys() - PROCESS_FIELDS - the_charts, "change _models.tpl"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"models": [named("org/model", id="b")]}, 'have the name "org/model"'),
        ({"models": [named("b", api={"flags": {"served_model_name": ["b", "org/model"]}})]}, 'the name "org/model"'),
        ({"models": [named("b", lora={"modules": {"org/model": "org/sql"}})]}, 'have the name "org/model"'),
        ({"models": [named("one/m"), named("two/m")]}, "give two/m another `id`"),
        ({"models": [{"replicas": 2}]}, "model"),
        ({"models": [named("b", replica=2)]}, "replica"),
        ({"models": [named("b", api={"replicas": 2})]}, "replicas"),
        ({"models": [named("b", id="B")]}, "id"),
        ({"models": [named("b", nodesPerReplica=2)]}, "for b in models: tensorParallelSize 1 does not divide"),
        ({"models": [named("b", api={"flags": {"engine-service": "c"}})]}, "for b in models: api.flags.engine-service"),
        ({"models": [named("b", api={"flags": {"root-path": "c"}})]}, "api.flags.root-path is not one of the flags"),
        ({"models": [named("b", api={"flags": {"seed": None}})]}, "api.flags.seed needs a value"),
        ({"model": {}, "models": [named("b")], "api": {"flags": {"tokenizer": "t"}}}, "tokenizer needs model.name"),
        (
            {"model": {}, "models": [named("b")], "worker": {"flags": {"lora-modules": "a=b"}}},
            "modules needs model.name",
        ),
        ({"model": {"hostPath": "/m"}, "models": [named("b")]}, "model.hostPath needs model.name"),
        ({"aliases": {"org/model": {"org/model": 1}}}, 'have the name "org/model"'),
        ({"aliases": {"chat": {"b": 1}}}, 'aliases.chat names "b", and the models are org/model'),
        ({"aliases": {"chat": "b"}}, 'aliases.chat names "b", and the models are org/model'),
        ({"aliases": {"chat": {"org/model": 0}}}, "aliases.chat needs a weight above 0"),
    ],
)
def test_mistakes_are_named(values, words):
    done = template(**values)
    assert done.returncode != 0 and words in done.stderr, done.stderr
