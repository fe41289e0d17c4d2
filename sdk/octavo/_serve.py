"""`octavo serve`: all three services on this machine."""

import signal
import time

from octavo._launcher import Launcher
from octavo._settings import ServeSettings
from octavo_runtime.errors import StartupError


def run(settings: ServeSettings) -> None:
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup still works
            signal.signal(signum, lambda number, _: signals.append(number))
    launcher, failure = Launcher(settings, with_api=True), None
    try:
        while not signals:
            if failure := launcher.failure():
                raise StartupError(failure)
            time.sleep(0.1)
    finally:
        launcher.stop(hurry=lambda: bool(failure) or signals.count(signal.SIGINT) > 1)
