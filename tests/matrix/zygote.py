"""A process that has imported the package, and forks instead of starting Python again.

A run with two learners has six processes, which would spend many seconds importing torch. Here they are real and
separate processes, which run their own `__main__`, but they start in milliseconds.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import traceback
import types
import warnings
from pathlib import Path
from unittest import mock

_SOCKET_VARIABLE = "MATRIX_ZYGOTE"
_LARGEST_REQUEST = 2**17
_MOST_DESCRIPTORS = 16
_PRELOADED = [
    "impala.actor.worker",
    "impala.cli.actor",
    "impala.cli.train",
    "tests.matrix.scripted",
    "torch.fx.experimental.symbolic_shapes",  # torch imports it, and sympy with it, at the first backward pass.
]


class Forked:
    """Stands in for `subprocess.Popen` of `python -m`. The process is really a child of the zygote."""

    def __init__(self, arguments, *, env, stdout, stderr, pass_fds=(), process_group=0, stdin=None):
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(os.environ[_SOCKET_VARIABLE])
        request = {
            "arguments": arguments[arguments.index("-m") + 1 :],
            "env": env,
            "cwd": str(Path.cwd()),
            "targets": [1, 2, *pass_fds],
            "group": process_group,
        }
        socket.send_fds(self._link, [json.dumps(request).encode()], [stdout, stderr, *pass_fds])
        self.pid = int(self._link.recv(32))
        self.returncode = None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._link], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("a forked process", timeout)
            self.returncode = int(self._link.recv(32))
            self._link.close()
        return self.returncode

    def terminate(self):
        self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)

    def _signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@contextlib.contextmanager
def running(folder):
    """Start the zygote. It ends when its input closes, so it cannot outlive this process."""
    address = str(folder / "zygote")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        )
    with process, mock.patch.dict(os.environ, {_SOCKET_VARIABLE: address}):
        yield


def _popen(arguments, **options):
    if arguments[0] == sys.executable:
        return Forked(arguments, **options)
    return subprocess.Popen(arguments, **options)


def _serve(listener):
    links = {}  # By the descriptor that says when the process has ended: its id, and the link to its parent.
    while True:
        for ready in select.select([sys.stdin, listener, *links], [], [])[0]:
            if ready is sys.stdin:
                for pid, _ in links.values():
                    os.kill(pid, signal.SIGKILL)
                return
            if ready is listener:
                pid, link = _fork(listener)
                links[os.pidfd_open(pid)] = pid, link
                continue
            pid, link = links.pop(ready)
            os.close(ready)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with link, contextlib.suppress(OSError):  # Its parent may have ended first.
                link.send(str(code).encode())


def _fork(listener):
    link, _ = listener.accept()
    message, descriptors, _, _ = socket.recv_fds(link, _LARGEST_REQUEST, _MOST_DESCRIPTORS)
    request = json.loads(message)
    pid = os.fork()
    if pid == 0:
        os._exit(_run(request, descriptors))
    for descriptor in descriptors:
        os.close(descriptor)
    with contextlib.suppress(OSError):  # Its parent may have ended already, and its group with it.
        os.setpgid(pid, request["group"])
        link.send(str(pid).encode())
    return pid, link


def _run(request, descriptors):
    """Become the process that was asked for, and return its exit code."""
    try:
        _keep_only(dict(zip(request["targets"], descriptors, strict=True)))
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        sys.argv = request["arguments"]
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)  # That is what saves the time.
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _keep_only(descriptors):
    """Give each descriptor the number that it has in the parent, and close all the others."""
    descriptors = {0: os.open(os.devnull, os.O_RDONLY), **descriptors}
    spare = max(*descriptors, *descriptors.values()) + 1
    for offset, descriptor in enumerate(descriptors.values()):
        os.dup2(descriptor, spare + offset)
    os.closerange(0, spare)
    for offset, target in enumerate(descriptors):
        os.dup2(spare + offset, target)
    os.closerange(spare, 2**12)


def _main():
    from impala.system import processes
    from tests.matrix import spy

    for module in _PRELOADED:
        importlib.import_module(module)
    spy.install()
    processes.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _popen})
    gc.freeze()  # Otherwise each fork would copy every page that its collector touches.
    _serve(socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    _main()
