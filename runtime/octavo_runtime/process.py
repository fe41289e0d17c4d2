"""A service's life as a process: its log, how it reports a failed start, and how it ends with its supervisor."""

import logging
import os
import shutil
import sys
import threading
from pathlib import Path

# Set by a supervisor for its children, to its private folder. It also holds their standard input open.
SUPERVISOR_VARIABLE = "_OCTAVO_SUPERVISOR"


def configure_logging(role: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s [{role}] %(message)s", level=logging.WARNING)
    for package in ("octavo", "octavo_api", "octavo_engine", "octavo_runtime", "octavo_worker"):
        logging.getLogger(package).setLevel(level.upper())


def error_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.error"


def report_failure(message: str) -> None:
    """Several services can fail for one cause, so a supervisor collects their reasons and shows one."""
    if folder := os.environ.get(SUPERVISOR_VARIABLE):
        error_file(Path(folder), os.getpid()).write_text(message)
    else:
        print(f"octavo: error: {message}", file=sys.stderr)


def end_with_supervisor() -> None:
    """Exit when the supervisor does. The kernel closes its end of the pipe even after SIGKILL."""
    folder = os.environ.get(SUPERVISOR_VARIABLE)
    if not folder:
        return

    def watch() -> None:
        while os.read(0, 1):
            pass
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
