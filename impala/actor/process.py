"""A host's hold on one actor: starting its process, feeding it grants, and restarting it when it fails."""

import contextlib
import hashlib
import signal
import socket
from collections import deque
from collections.abc import Iterator

from impala.actor.channel import Pipe, SharedWeights
from impala.system import timeouts
from impala.system.processes import Child
from impala.system.stopwatch import Stopwatch
from impala.wire.messages import Ack, Delivery, Failure, Grant, Message, Pulse, Verdict, Welcome

MAX_FAILURES = 4  # In a row, with no unroll between.
_IMPORT_SECONDS = 60.0  # Allowed on top of the restart time-out while a process starts.


class ActorProcess:
    def __init__(self, index: int, board: SharedWeights) -> None:
        self.index = index
        self.failure: Failure | None = None  # Set once it is given up.
        self._board = board
        self._process: tuple[Child, Pipe] | None = None
        self._job: Welcome | None = None
        self._has_job = self._ready = False
        self._held: deque[Grant] = deque()  # Until the weights that they need are here.
        self._playing: set[int] = set()  # Tickets passed on to the process.
        self._valid: set[int] = set()  # Tickets of the present connection.
        self._starts = self._failures = self._steps = 0
        self._start_at = self._moved_at = 0.0
        self._idle = Stopwatch()

    @property
    def descriptors(self) -> list[int]:
        return [self._process[1].socket.fileno()] if self._process else []

    @property
    def awaits_weights(self) -> bool:
        return bool(self._held)

    @property
    def has_work(self) -> bool:
        return bool(self._held or self._playing)

    def assign(self, job: Welcome) -> None:
        """Begin a connection. Work for another learner is dropped with its process, whose envs are mid-game."""
        self._held.clear()
        self._valid.clear()
        if self._job is None or job.learner != self._job.learner:
            if self._has_job:
                self.stop()
            self._job, self.failure, self._failures, self._start_at = job, None, 0, 0.0

    def grant(self, grant: Grant) -> None:
        if self._ready and len(self._held) < 2:
            self._held.append(grant)
            self._valid.add(grant.ticket)

    def pulse(self, now: float) -> Pulse:
        return Pulse(ready=self._ready, steps=self._board.steps(self.index), waited=self._idle.read(now))

    def tend(self, version: int, now: float) -> Iterator[tuple[Message, bytes]]:
        """Do what is due, given the weights' version. Yields news for the learner; an `Ack` means newly ready."""
        if self._process is None:
            if self.failure or now < self._start_at:
                return
            self._process = self._spawn()
        child, pipe = self._process
        code = child.exit_code()  # Before reading, so that its last words are not missed.
        with contextlib.suppress(ConnectionError):  # It has died, which the next call will see.
            self._pass_on(pipe, version, now)

        for message, payload in pipe.receive():
            self._moved_at = now
            match message:
                case Ack():
                    self._ready = True
                    yield message, b""
                case Delivery():
                    self._failures = 0
                    self._playing.discard(message.ticket)
                    if message.ticket in self._valid:
                        self._valid.remove(message.ticket)
                        yield message, payload
                case Failure():
                    yield self.fail(message.text, now, message.verdict), b""
                    return
        if code is not None:
            how = f"was killed by {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
            yield self.fail(f"its process {how}", now), b""
        elif self._job and self._is_stuck(self._job.restart_timeout, now):
            why = f"it made no step for {self._job.restart_timeout:g} s; for a slow env, raise --fleet.restart-timeout"
            yield self.fail(why, now), b""
        self._idle.set(self._ready and not self._playing, now)

    def fail(self, text: str, now: float, verdict: Verdict = "restarting") -> Failure:
        """End the process, to be restarted unless that is hopeless, and return what to tell the learner."""
        self.stop()
        self._failures += 1
        self._start_at = now + timeouts.FIRST_BACKOFF * 2 ** (self._failures - 1)
        if verdict == "restarting" and self._failures >= MAX_FAILURES:
            verdict = "crashed"
        failure = Failure(actor=self.index, text=text, verdict=verdict)
        self.failure = None if verdict == "restarting" else failure
        return failure

    def dismiss(self) -> None:
        """Ask the process to close its envs and end."""
        if self._process:
            self._process[1].socket.close()

    def wait(self, seconds: float) -> None:
        if self._process and self._ready:
            self._process[0].wait(seconds)

    def stop(self, grace: float = 0) -> None:
        if self._process:
            self.dismiss()
            self._process[0].close(grace if self._ready else 0)
        self._process, self._has_job, self._ready = None, False, False
        for tickets in (self._held, self._playing, self._valid):
            tickets.clear()

    def _spawn(self) -> tuple[Child, Pipe]:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), self._board.descriptor)
            arguments = ["impala.actor.worker", *map(str, (self.index, *descriptors))]
            child = Child(arguments, descriptors=descriptors)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)  # A whole job fits, so sending never waits.
        ours.setblocking(False)
        return child, Pipe(ours)

    def _pass_on(self, pipe: Pipe, version: int, now: float) -> None:
        if self._job and not self._has_job:
            self._has_job, self._moved_at, self._starts = True, now, self._starts + 1
            digest = hashlib.sha256(f"{self._job.seed} {self.index} {self._starts}".encode()).digest()
            pipe.send(self._job.model_copy(update={"seed": int.from_bytes(digest[:7])}))
        while self._held and self._held[0].min_version <= version:
            if not self._playing:
                self._moved_at = now
            self._playing.add(self._held[0].ticket)
            pipe.send(self._held.popleft())

    def _is_stuck(self, timeout: float, now: float) -> bool:
        if (steps := self._board.steps(self.index)) != self._steps:
            self._steps, self._moved_at = steps, now
        if self._ready:
            return bool(self._playing) and now - self._moved_at > timeout
        return self._has_job and now - self._moved_at > timeout + _IMPORT_SECONDS
