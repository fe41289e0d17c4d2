"""`octavo api`."""

import os
import signal
import sys
from collections.abc import Callable

from octavo_api.catalog import Catalog
from octavo_api.early_health import EarlyHealth
from octavo_api.settings import ApiSettings
from octavo_api.watched_files import WatchedFile
from octavo_runtime.addresses import bind
from octavo_runtime.logs import log_requests
from octavo_runtime.resources import allow_many_connections


def keep_transformers_light() -> None:
    """It imports torch whenever it can, which would cost this process seconds and 200 MB for nothing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def run(settings: ApiSettings, read_catalog: Callable[[], Catalog], file: WatchedFile | None) -> None:
    """`read_catalog` is called again whenever `file` changes."""
    log_requests(settings.enable_log_requests)
    for signum in (signal.SIGINT, signal.SIGTERM):  # until it serves, there is nothing to wind down
        signal.signal(signum, lambda *_: os._exit(0))
    catalog = read_catalog()
    listener = bind(settings.listening(settings.host), settings.port)
    early_health = EarlyHealth(listener, settings.root_path)

    allow_many_connections()
    keep_transformers_light()
    # Imported late, since that takes seconds and a bad address should be reported at once.
    import uvloop

    from octavo_api.server import serve

    uvloop.run(serve(settings, listener, catalog, read_catalog, file, early_health))
    os._exit(0)  # a thread that tokenizes or watches Kubernetes must not hold up the exit
