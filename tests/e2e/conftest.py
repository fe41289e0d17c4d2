import secrets

import pytest

from tests.e2e.cluster import API_KEY, CACHE, INGRESS_CLASS, MODELS, Namespace, Release, merged, run

_NAMESPACE = pytest.StashKey[Namespace]()


@pytest.fixture(scope="session")
def namespace(request):
    space = request.config.stash[_NAMESPACE] = Namespace(f"octavo-e2e-{secrets.token_hex(3)}")
    run("kubectl", "create", "namespace", space.name)
    try:
        space.enforce("restricted")
        space.kubectl("create", "secret", "generic", "keys", f"--from-literal=api-key={API_KEY} another")
        for name, folder in (("models", MODELS), ("cache", CACHE)):
            if folder:
                space.claim(name, folder)
        yield space
    finally:
        run("kubectl", "delete", "namespace", space.name)
        run("kubectl", "delete", "persistentvolumes", "--selector", f"e2e={space.name}")


@pytest.fixture(scope="session")
def cpu_release(namespace):
    """Makes a release on CPUs behind the Ingress, small enough that several replicas fit on two cores."""

    def make(name, values):
        release = Release(namespace, name, "cpu.yaml", {"secrets": {"apiKey": {"name": "keys"}}})
        worker = {"flags": {"cpu-threads": 1, "max-model-len": 512, "kv-cache-memory-bytes": "256M"}}
        worker |= {"cache": {"persistentVolumeClaim": "cache"}} if CACHE else {}
        ingress = {"enabled": True, "host": release.host, "className": INGRESS_CLASS}
        release.values = merged(release.values | {"worker": worker, "ingress": ingress}, values)
        return release

    return make


@pytest.fixture(autouse=True)
def _own_line():
    print()


def pytest_exception_interact(node):
    """The pods are about to be removed, and their logs with them."""
    if space := node.config.stash.get(_NAMESPACE, None):
        print(space.kubectl("get", "pods,hpa", check=False).stdout)
        selector = "--selector=app.kubernetes.io/name=octavo"
        print(space.kubectl("logs", selector, "--prefix", "--tail=30", "--ignore-errors", check=False).stdout)
