"""Starts the tests' Octavo processes by forking a process that has already imported their libraries.

Imports are nine tenths of the time that a tiny model's server takes to start. So `running` replaces `subprocess.Popen`
with a subclass that hands `python -m octavo ...` and the tests' own modules to one of two fork servers: the
workers' has torch, and the others' does not. What results is a real process with the arguments, variables and standard
streams that were asked for, and its own children are forked too. Only its parent and its line in `ps` differ, which
`descendants` makes up for.

A command starts afresh, with all its children, if a variable that a library may read on import differs from the fork
servers'. `FRESH` is such a variable, for the tests of starting itself. Set it for pytest to fork nothing at all.
"""

import contextlib
import gc
import importlib
import inspect
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

FRESH = {"OCTAVO_TEST_NO_FORKS": "1"}

_ROOT = Path(__file__).parents[2]
_BUGS = Path(__file__).with_name("faulty")  # a fork runs its sitecustomize.py as Python would have at the start
_FOLDER_VARIABLE = "OCTAVO_TEST_FORK_SERVERS"  # holds their sockets, their variables, and a record of each fork
# The starts of the variables that may differ, since nothing reads them while the fork servers import.
_READ_LATER = ("OCTAVO_", "_OCTAVO_", "VLLM_", "PYTEST_", "GLOO_", "NCCL_", "TOKENIZERS_", "TORCHINDUCTOR_")
_READ_LATER += ("OTEL_", "HUNG_MARK", "COLUMNS", "LINES")  # readline sets the last two, unseen by os.environ
# A service sets these for itself, and so for its children.
_READ_LATER += ("GRPC_VERBOSITY", "TRANSFORMERS_VERBOSITY", "NUMBA_NUM_THREADS", "TORCH_BLAS_PREFER_CUBLASLT")
_MESSAGE_BYTES = 1 << 18
_RealPopen = subprocess.Popen


@contextlib.contextmanager
def running():
    """For pytest's session. The processes of xdist inherit the servers of the first, and each imports on demand."""
    if sys.platform != "linux" or FRESH.items() <= os.environ.items():
        yield
        return
    with contextlib.ExitStack() as stack:
        if _FOLDER_VARIABLE not in os.environ:
            folder = os.environ[_FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
            stack.callback(os.environ.pop, _FOLDER_VARIABLE)
            Path(folder, "variables").write_text(json.dumps(_read_on_import(os.environ)))
            for kind in _IMPORTS:
                stack.enter_context(_start_server(folder, kind))
        subprocess.Popen = Popen
        stack.callback(setattr, subprocess, "Popen", _RealPopen)
        yield


def _start_server(folder, kind):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/{kind}")
        listener.listen()
        script = f"from {__name__} import serve; serve({kind!r}, {listener.fileno()})"
        # It ends when its standard input closes.
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        return _RealPopen([sys.executable, "-c", script], cwd=_ROOT, **options)


def _python_path(variables):
    return [folder for folder in variables.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _read_on_import(variables):
    variables = {**variables, "PYTHONPATH": [folder for folder in _python_path(variables) if folder != str(_BUGS)]}
    return {name: value for name, value in variables.items() if name in FRESH or not name.startswith(_READ_LATER)}


def _module_and_arguments(command):
    match command:
        case [sys.executable, "-m", module, *arguments] | [sys.executable, "-P", "-m", module, *arguments]:
            return module, arguments
    return "", []


def _server_for(command):
    module, arguments = _module_and_arguments(command)
    if module == "octavo":
        return "torch" if arguments[:1] == ["worker"] else "text"
    return "torch" if module.startswith("tests.support.") else None


class Popen(_RealPopen):
    _link = None  # to the fork server, which sends the exit status over it

    def _execute_child(self, *arguments):
        asked = inspect.signature(super()._execute_child).bind(*arguments).arguments
        command = [str(word) for word in asked["args"]] if isinstance(asked["args"], list) else []
        variables = dict(os.environ if asked["env"] is None else asked["env"])
        folder = Path(os.environ[_FOLDER_VARIABLE])
        is_plain = not any(asked[name] for name in ("preexec_fn", "pass_fds", "cwd", "start_new_session"))
        if not (
            (kind := _server_for(command))
            and is_plain
            and Path.cwd() == _ROOT
            and _read_on_import(variables) == json.loads((folder / "variables").read_text())
        ):
            return super()._execute_child(*arguments)
        request = {"command": command, "variables": variables, "parent": os.getpid(), "group": asked["process_group"]}
        given = asked["p2cread"], asked["c2pwrite"], asked["errwrite"]
        streams = [inherited if stream == -1 else stream for inherited, stream in enumerate(given)]
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(str(folder / kind))
        socket.send_fds(self._link, [json.dumps(request).encode()], streams)
        self.pid = int(self._link.recv(_MESSAGE_BYTES))  # if the server could not import, its error is on the terminal
        self._close_pipe_fds(*(asked[end] for end in inspect.signature(self._close_pipe_fds).parameters))

    def poll(self):
        return self._await_status(timeout=0) if self._link else super().poll()

    def wait(self, timeout=None):
        if not self._link:
            return super().wait(timeout)
        if self._await_status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _await_status(self, timeout):
        poller = select.poll()
        poller.register(self._link, select.POLLIN)
        if poller.poll(None if timeout is None else 1000 * max(timeout, 0)):
            # The status stays to be read, since other threads may wait too. A server that ends kills its forks.
            self.returncode = int(self._link.recv(_MESSAGE_BYTES, socket.MSG_PEEK) or -signal.SIGKILL)
        return self.returncode

    def __del__(self):
        if self._link:
            self._link.close()
        super().__del__()


class _Fork(psutil.Process):
    def __init__(self, pid, request):
        super().__init__(pid)
        self._request = request

    def cmdline(self):
        return self._request["command"]

    def environ(self):
        return self._request["variables"]


def descendants(pid):
    """The processes that `pid` has started, however indirectly, as psutil would show them had none been forked."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        found += psutil.Process(pid).children()
    folder = os.environ.get(_FOLDER_VARIABLE)
    for record in sorted(Path(folder).glob("*.fork"), key=lambda path: int(path.stem)) if folder else ():
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):  # it has just ended
            request = json.loads(record.read_text())
            if request["parent"] == pid:
                found.append(_Fork(int(record.stem), request))
    return found + [descendant for child in found for descendant in descendants(child.pid)]


def _import_for_text():
    # The gateway does these two before it imports transformers.
    sys.modules["torch"] = None
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    for name in ("octavo._cli", "octavo_engine.service", "octavo_api.server", "uvloop"):
        importlib.import_module(name)
    for name in ("models.auto.tokenization_auto", "tokenization_utils_tokenizers", "utils.chat_template_utils"):
        importlib.import_module(f"transformers.{name}")
    del sys.modules["torch"]


def _import_for_torch():
    for name in ("octavo._cli", "octavo_worker.service", "torch"):
        importlib.import_module(name)
    importlib.import_module("numba").njit(lambda: 0)()  # Numba imports most of itself when it first compiles
    sys.meta_path.insert(0, _NumbaRereadsItsThreads)


class _NumbaRereadsItsThreads:
    """A worker sets NUMBA_NUM_THREADS and then imports its kernels, but here Numba has been imported before."""

    @staticmethod
    def find_spec(name, *_):
        if name == "octavo_worker.kernels.cpu":
            config = sys.modules["numba"].config
            config.reload_config()
            sys.modules["numba.np.ufunc.parallel"].NUM_THREADS = config.NUMBA_NUM_THREADS


_IMPORTS = {"text": _import_for_text, "torch": _import_for_torch}


def serve(kind, listener_fd):
    listener = socket.socket(fileno=listener_fd)
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        return
    gc.disable()
    _IMPORTS[kind]()
    gc.freeze()  # or each fork's collector would walk all that, and so copy it
    gc.enable()
    assert threading.active_count() == 1, "a fork would lack the other threads"
    subprocess.Popen = Popen
    _become(*_fork_on_request(listener))


def _fork_on_request(listener):
    """Returns only in a fork, with its request and its standard streams."""
    folder = Path(os.environ[_FOLDER_VARIABLE])
    forks = {}  # each one's id and link, by a descriptor that is readable once it has ended
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *forks], [], [])[0]):
        for ended in forks.keys() & ready:
            pid, link = forks.pop(ended)
            os.close(ended)
            (folder / f"{pid}.fork").unlink()
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with link, contextlib.suppress(ConnectionError):
                link.send(b"%d" % status)
        if listener not in ready:
            continue
        link, _ = listener.accept()
        message, streams, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 3)
        if not message:  # whoever asked has been killed
            link.close()
            continue
        if (pid := os.fork()) == 0:
            for ended, (_, other_link) in forks.items():
                os.close(ended)
                other_link.close()
            listener.close()
            link.close()
            return json.loads(message), streams
        for stream in streams:
            os.close(stream)
        forks[os.pidfd_open(pid)] = pid, link
        (unfinished := folder / str(pid)).write_bytes(message)
        unfinished.rename(folder / f"{pid}.fork")
        with contextlib.suppress(ConnectionError):
            link.send(b"%d" % pid)
    for pid, _ in forks.values():
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _become(request, streams):
    for standard, stream in enumerate(streams):
        os.dup2(stream, standard)
        os.close(stream)
    if request["group"] == 0:
        os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.orig_argv = request["command"]
    if str(_BUGS) in _python_path(os.environ):
        exec((_BUGS / "sitecustomize.py").read_text(), {})
    module, sys.argv[1:] = _module_and_arguments(request["command"])
    runpy.run_module(module, run_name="__main__", alter_sys=True)
