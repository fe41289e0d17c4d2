"""The `octavo` command."""

import importlib
import os
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from octavo import _flags
from octavo._launcher import ROLES
from octavo._settings import LINK_FIELDS, BatchSettings, BenchSettings, ChatSettings, RemoteBatchSettings, ServeSettings
from octavo_runtime import __version__, process
from octavo_runtime.errors import StartupError
from octavo_runtime.logs import configure_logging
from octavo_runtime.settings import Settings
from octavo_scaler.settings import ScalerSettings


class Command(NamedTuple):
    summary: str
    settings: type[Settings]
    module: str  # has run(settings); imported late, since an image holds only one service's requirements
    hidden: Collection[str] = ()


COMMANDS = {
    "serve": Command("Serve one or more models on this machine.", ServeSettings, "octavo._launcher", LINK_FIELDS),
    "api": Command("Run the HTTP gateway alone.", ROLES["api"], "octavo._gateway"),
    "engine": Command("Run the engine core alone.", ROLES["engine"], "octavo_engine.service"),
    "worker": Command("Run the worker alone.", ROLES["worker"], "octavo_worker.service"),
    "chat": Command("Chat with a running server.", ChatSettings, "octavo._chat"),
    "run-batch": Command("Answer a file of requests.", BatchSettings, "octavo._batch.command", LINK_FIELDS),
    "run-batch --url": Command("Have a running server answer them.", RemoteBatchSettings, "octavo._batch.command"),
    "bench": Command("Measure any OpenAI-compatible server.", BenchSettings, "octavo._bench.command"),
    "scaler": Command("On Kubernetes, keep workers in step with engines.", ScalerSettings, "octavo_scaler.service"),
}


def _run(arguments: Sequence[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name == "run-batch" and any(word.partition("=")[0] == "--url" for word in arguments):
        name = "run-batch --url"  # a client, which has none of a model's flags, and reads no server's key
    if name in ("-h", "--help"):
        print("usage: octavo COMMAND [flags]\n")
        print(*(f"  {name:17}{command.summary}" for name, command in COMMANDS.items()), sep="\n")
        print("\n" + _flags.examples("serve", "chat", "bench", each=1))
        print("\n`octavo COMMAND --help` lists a command's flags, with more examples.")
    elif name in ("-v", "--version"):
        print(__version__)
    elif command := COMMANDS.get(name):
        report = _flags.Report()
        settings = _flags.from_arguments(command.settings, name, command.summary, arguments[1:], command.hidden, report)
        configure_logging(arguments[0], settings.log_level, settings.log_format)
        report.log()
        importlib.import_module(command.module).run(settings)
    else:
        raise StartupError(f"unknown command {name}{_flags.suggestion(name, COMMANDS) or '; see octavo --help'}")


def main(arguments: Sequence[str] | None = None) -> None:
    process.end_with_supervisor()
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except StartupError as error:
        process.report_failure(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
