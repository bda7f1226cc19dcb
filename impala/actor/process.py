"""A host's handle on one actor: it starts the process, passes it grants, and restarts it when it fails."""

import contextlib
import signal
import socket
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from impala.actor.channel import Pipe, SharedWeights
from impala.actor.restarts import STARTUP_SECONDS, Restarts, seed_for_start, stuck
from impala.system.processes import Child
from impala.system.stopwatch import Stopwatch
from impala.wire.messages import MAX_GRANTS_HELD, Ack, Delivery, Failure, Grant, Message, Pulse, Welcome


class _Worker(NamedTuple):
    child: Child
    pipe: Pipe


class ActorProcess:
    """Its *job* is the welcome of the learner that it plays for."""

    def __init__(self, index: int, shared: SharedWeights) -> None:
        self.index = index
        self._shared = shared
        self._restarts = Restarts()
        self._job: Welcome | None = None
        self._starts = 0
        self._played_before_welcome = 0
        self._idle = Stopwatch()

        self._worker: _Worker | None = None
        self._worker_has_job = False
        self._is_ready = False  # Whether the worker has built its envs.
        self._steps = 0
        self._progress_at = 0.0

        self._held: deque[Grant] = deque()  # Grants that wait for the weights that they need.
        self._playing: set[int] = set()  # The tickets that the worker has.
        self._valid: set[int] = set()  # The tickets that came on the present connection.

    @property
    def final_failure(self) -> Failure | None:
        """Why it has been given up, if it has."""
        return self._restarts.final_failure

    @property
    def descriptors(self) -> list[int]:
        """What to wait on for the worker's messages."""
        return [self._worker.pipe.socket.fileno()] if self._worker else []

    @property
    def awaits_weights(self) -> bool:
        return bool(self._held)

    @property
    def has_work(self) -> bool:
        return bool(self._held or self._playing)

    def assign(self, job: Welcome) -> None:
        """Begin a connection. If the learner is a new one, the worker is replaced, because its envs are mid-game."""
        self._held.clear()
        self._valid.clear()
        if self._job is None or job.learner != self._job.learner:
            if self._worker_has_job:
                self.stop()
            self._job = job
            self._restarts = Restarts()
        self._played_before_welcome = self._shared.played(self.index)

    def grant(self, grant: Grant) -> None:
        if self._is_ready and len(self._held) < MAX_GRANTS_HELD:
            self._held.append(grant)
            self._valid.add(grant.ticket)

    def pulse(self, now: float) -> Pulse:
        return Pulse(
            ready=self._is_ready,
            steps=self._shared.steps(self.index),
            waited=self._idle.read(now),
            played=self._shared.played(self.index) - self._played_before_welcome,
        )

    def poll(self, version: int, now: float) -> Iterator[tuple[Message, bytes]]:
        """Do whatever is due, given the version of the shared weights.

        It yields messages for the learner, and an `Ack` when the worker has become ready.
        """
        if self._worker is None:
            if not self._restarts.may_start(now):
                return
            self._worker = self._spawn()
        child, pipe = self._worker
        exit_code = child.exit_code()  # It is read before the messages, so that the last of them are not missed.
        with contextlib.suppress(ConnectionError):  # The worker has died, which the next call will see.
            self._send_work(pipe, version, now)

        for message, payload in pipe.receive():
            self._progress_at = now
            match message:
                case Ack():
                    self._is_ready = True
                    yield message, b""
                case Delivery():
                    self._restarts.note_unroll()
                    self._playing.discard(message.ticket)
                    if message.ticket in self._valid:
                        self._valid.remove(message.ticket)
                        yield message, payload
                case Failure():
                    yield self.fail(message, now), b""
                    return

        if exit_code is not None:
            yield self.fail(_exited(self.index, exit_code), now), b""
        elif self._job and self._is_stuck(self._job.restart_timeout, now):
            yield self.fail(stuck(self.index, self._job.restart_timeout), now), b""
        self._idle.set(self._is_ready and not self._playing, now)

    def fail(self, failure: Failure, now: float) -> Failure:
        """End the worker, to be restarted unless that is hopeless, and return what to tell the learner."""
        self.stop()
        return self._restarts.note_failure(failure, now)

    def dismiss(self) -> None:
        """Ask the worker to close its envs and end."""
        if self._worker:
            self._worker.pipe.socket.close()

    def wait(self, seconds: float) -> None:
        """Wait for the worker to end, if it has envs to close."""
        if self._worker and self._is_ready:
            self._worker.child.wait(seconds)

    def stop(self, grace: float = 0) -> None:
        """Kill the worker, after `grace` seconds if it has envs to close."""
        if self._worker:
            self.dismiss()
            self._worker.child.close(grace if self._is_ready else 0)
        self._worker = None
        self._worker_has_job = False
        self._is_ready = False
        self._held.clear()
        self._playing.clear()
        self._valid.clear()

    def _spawn(self) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [
                "impala.actor.worker",
                f"--index={self.index}",
                f"--pipe={theirs.fileno()}",
                f"--weights={self._shared.descriptor}",
            ]
            child = Child(arguments, descriptors=(theirs.fileno(), self._shared.descriptor))
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)  # A whole job fits, so sending never waits.
        ours.setblocking(False)
        return _Worker(child, Pipe(ours))

    def _send_work(self, pipe: Pipe, version: int, now: float) -> None:
        if self._job and not self._worker_has_job:
            self._worker_has_job = True
            self._progress_at = now
            self._starts += 1
            seed = seed_for_start(self._job.seed, self.index, self._starts)
            pipe.send(self._job.model_copy(update={"seed": seed}))

        while self._held and self._held[0].min_version <= version:
            if not self._playing:
                self._progress_at = now
            grant = self._held.popleft()
            self._playing.add(grant.ticket)
            pipe.send(grant)

    def _is_stuck(self, timeout: float, now: float) -> bool:
        steps = self._shared.steps(self.index)
        if steps != self._steps:
            self._steps = steps
            self._progress_at = now
        silence = now - self._progress_at
        if self._is_ready:
            return bool(self._playing) and silence > timeout
        return self._worker_has_job and silence > timeout + STARTUP_SECONDS


def _exited(index: int, code: int) -> Failure:
    how = f"was killed by {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
    return Failure(actor=index, text=f"its process {how}", verdict="restarting")
