"""`octavo api`."""

import os
import signal
import sys

from octavo_api.early_health import EarlyHealth
from octavo_api.settings import ApiSettings
from octavo_runtime.addresses import bind, check_link
from octavo_runtime.errors import StartupError
from octavo_runtime.logs import log_requests
from octavo_runtime.resources import allow_many_connections


def keep_transformers_light() -> None:
    """It imports torch whenever it can, which would cost this process seconds and 200 MB for nothing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def run(settings: ApiSettings) -> None:
    log_requests(settings.enable_log_requests)
    for signum in (signal.SIGINT, signal.SIGTERM):  # until it serves, there is nothing to wind down
        signal.signal(signum, lambda *_: os._exit(0))
    if settings.engine_service and not settings.link_secret:
        raise StartupError("--engine-service finds engines over TCP: give every service the same OCTAVO_LINK_SECRET")
    if not settings.engine_service:
        for address in settings.engine_address:
            check_link(address, settings.link_secret)
    listener = bind(settings.listening(settings.host), settings.port)
    early_health = EarlyHealth(listener, settings.root_path)

    allow_many_connections()
    keep_transformers_light()
    # Imported late, since that takes seconds and a bad address should be reported at once.
    import uvloop

    from octavo_api.server import serve

    uvloop.run(serve(settings, listener, early_health))
    os._exit(0)  # a thread that tokenizes or watches Kubernetes must not hold up the exit
