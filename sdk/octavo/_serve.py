"""`octavo serve`: all three services on this machine."""

import signal
import threading

from octavo._launcher import ROLES, Launcher
from octavo._settings import ServeSettings
from octavo_runtime.errors import StartupError


def run(settings: ServeSettings) -> None:
    stopping = threading.Event()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup still works
            signal.signal(signum, lambda *_: stopping.set())
    launcher = Launcher(settings, ["worker"] if settings.node_rank else list(ROLES))
    try:
        while not stopping.wait(0.1):
            if failure := launcher.failure():
                raise StartupError(failure)
    finally:
        launcher.stop()
