"""Lets a forked command start its children without importing torch again.

Before it runs anything, a process forks a *spare* copy of itself, and has that fork each child. So a child inherits no
thread, socket or module from its parent's work. The parent adopts it, so it is a real child, in its guard's process
group, and it shows its own arguments.
"""

import ctypes
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
import types
import warnings
from pathlib import Path

from impala.system import processes

_FORKED = (
    "impala",
    "impala.actor.worker",
    "impala.distributed.worker",
    "impala.evaluation.worker",
    "impala.sweep.trial",
)
_LARGEST_REQUEST = 2**17
_MOST_DESCRIPTORS = 16
_LINK = 3  # The spare's descriptor for its socket.
_PR_SET_CHILD_SUBREAPER = 36  # From Linux's prctl.h.


def fork_children():
    """Have every later `Child` of this process be a fork of it as it is now, when it must have only one thread."""
    processes.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": Spare().popen})


def run_module(arguments, cwd, env, path):
    """Turn this process into `python -m` with these arguments."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:] = path
    sys.argv = arguments
    warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)  # That is what saves the time.
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


class Spare:
    """It ends when its socket closes, so it cannot outlive this process."""

    def __init__(self):
        self._lock = threading.Lock()
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            _fork(_serve, theirs.fileno())

    def popen(self, command, **options):
        """Stand in for `subprocess.Popen`, as `Child` calls it."""
        arguments = command[3:]
        if command[:3] != [sys.executable, "-P", "-m"] or arguments[0] not in _FORKED:
            return subprocess.Popen(command, **options)
        request = {
            "arguments": arguments,
            "cwd": str(Path.cwd()),
            "env": options["env"],
            "group": options["process_group"],
            "targets": [1, 2, *options["pass_fds"]],
        }
        descriptors = [options["stdout"], options["stderr"], *options["pass_fds"]]
        with self._lock:
            _adopt_orphans(True)
            socket.send_fds(self._link, [json.dumps(request).encode()], descriptors)
            pid = int(self._link.recv(32))
            self._link.recv(32)  # The process that forked it has ended.
            _adopt_orphans(False)
        return _Adopted(command, pid)


class _Adopted(subprocess.Popen):
    """A `Popen` for a child that runs already."""

    def __init__(self, command, pid):
        super().__init__(command)
        self.pid = pid

    def _execute_child(self, *_):
        self._child_created = True


def _adopt_orphans(adopts):
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0) == 0


def _fork(function, *arguments):
    """Call a function in a new process, which then exits. Return the process's id."""
    pid = os.fork()
    if pid:
        return pid
    code = 1
    try:
        function(*arguments)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve(descriptor):
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)  # A test may signal a whole tree of processes.
    nowhere = os.open(os.devnull, os.O_WRONLY)  # For the errors that come of its parent being killed.
    _keep_only({1: nowhere, 2: nowhere, _LINK: descriptor})
    link = socket.socket(fileno=_LINK)
    while True:
        message, descriptors, _, _ = socket.recv_fds(link, _LARGEST_REQUEST, _MOST_DESCRIPTORS)
        if not message:
            return
        _, status = os.waitpid(_fork(_leave_orphan, link, json.loads(message), descriptors), 0)
        if status:
            return  # The parent has ended, and its child's group with it.
        for received in descriptors:
            os.close(received)
        link.send(b"ended")


def _leave_orphan(link, request, descriptors):
    os.setpgid(0, request["group"])
    pid = _fork(_become_child, request, descriptors)
    link.send(str(pid).encode())


def _become_child(request, descriptors):
    _keep_only(dict(zip(request["targets"], descriptors, strict=True)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
    fork_children()
    _show(request["arguments"])
    env = request["env"]
    try:
        run_module(request["arguments"], request["cwd"], env, env["PYTHONPATH"].split(os.pathsep))
    finally:
        sys.stdout.flush()


def _show(arguments):
    import setproctitle  # Importing it can change a process, so pytest's own does not.

    title = " ".join(["python", "-m", *arguments])
    setproctitle.setproctitle(title)
    assert setproctitle.getproctitle() == title, "a test that looks for a secret in it must see it whole"


def _keep_only(descriptors):
    """Give each of the values the number that is its key, and close every other descriptor."""
    descriptors = {0: os.open(os.devnull, os.O_RDONLY), **descriptors}
    unused = max(*descriptors, *descriptors.values()) + 1
    for offset, descriptor in enumerate(descriptors.values()):
        os.dup2(descriptor, unused + offset)
    os.closerange(0, unused)
    for offset, target in enumerate(descriptors):
        os.dup2(unused + offset, target)
    os.closerange(unused, 2**12)
