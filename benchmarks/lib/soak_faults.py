"""The run of soak.py: a learner and two hosts, the faults that can be caused in them, and what is seen meanwhile."""

import contextlib
import os
import random
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from impala.checkpoints.format import Damaged, read_checkpoint, read_progress
from impala.errors import Diverged
from impala.learner.divergence import check_sound
from impala.system.processes import STOP_SIGNALS, TOKEN_VARIABLE
from impala.wire.keys import new_token
from lib.common import BENCHMARKS, free_port, impala, read_json, read_lines
from lib.processes import kill_tree, tree
from lib.relay import Relay

CHECKPOINT_EVERY = 30  # Seconds.
_HOSTS = 2
_SETTLING_SECONDS = 60  # Before a process's memory counts.
_SMALLEST_CHECKPOINT = 20_000  # Bytes. The other files that a run writes through .partial are smaller.


class Soak:
    def __init__(self, folder: Path, seed: int, env: str) -> None:
        self.run = folder / "run"
        self.log = folder / "log"
        self.saved_on_signal: list[bool] = []
        self.survived_full_disk: list[bool] = []
        self.best_scores: list[float] = []  # What the best checkpoint was measured to score, second by second.
        self.seconds_lost: list[float] = []  # Of training, for each kill of the learner.
        self.torn_saves = 0
        self.bad_resumes = 0
        self.sound_checkpoints: dict[tuple[str, int], bool] = {}  # By name and time of writing.
        self.memory: defaultdict[psutil.Process, list[int]] = defaultdict(list)
        self.commands: dict[psutil.Process, str] = {}  # How the command line of each process in `memory` begins.
        self.orphans: set[psutil.Process] = set()

        self._env = env
        self._seed = seed
        self._random = random.Random(seed)
        os.environ["SOAK_FOLDER"] = str(folder)  # In this process too, because the best checkpoint plays here.
        self._variables = {TOKEN_VARIABLE: new_token(), "PYTHONPATH": str(BENCHMARKS)}
        self._port = free_port()
        self._relays = [Relay(self._port) for _ in range(_HOSTS)]
        self._start_learner()
        self._hosts = [self._start_host(index) for index in range(_HOSTS)]

    def kill_learner(self) -> None:
        killed_at = self._kill(self.learner)
        self.torn_saves += self._is_saving()
        saved_at = max((path.stat().st_mtime for path in self.run.glob("checkpoints/*")), default=0)
        self.seconds_lost.append(killed_at - max(saved_at, self._trains_since))
        saved = self._saved_frames()
        self._start_learner()
        # Resuming from an earlier checkpoint would have cut the newest one's line.
        logged = [line["frames"] for line in read_lines(self.run / "metrics.jsonl")]
        if saved and saved not in logged:
            self.bad_resumes += 1

    def kill_learner_as_it_saves(self) -> None:
        self._wait_for_a_save()
        self.kill_learner()

    def signal_learner_as_it_saves(self) -> None:
        self._wait_for_a_save()
        number = self._random.choice(STOP_SIGNALS)
        self.learner.send_signal(number)
        code = self.learner.wait(30)
        summary = read_json(self.run / "summary.json")
        self.saved_on_signal.append(code == 128 + number and self._saved_frames() == summary["frames"])
        self._start_learner()

    def fill_disk(self) -> None:
        """Limit the size of the learner's files, which cuts a write short as a full disk does."""
        saved = self._saved_frames()
        limit = (self.run / "metrics.jsonl").stat().st_size + 100
        self.learner.rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
        code = self.learner.wait(2 * CHECKPOINT_EVERY)
        self.survived_full_disk.append(code == 1 and self._saved_frames() >= saved)
        self._start_learner()

    def diverge(self) -> None:
        self._order("diverge")

    def show_outlier(self) -> None:
        self._order("outlier")

    def kill_host(self) -> None:
        index = self._random.randrange(_HOSTS)
        self._kill(self._hosts[index])
        self._hosts[index] = self._start_host(index)

    def kill_actor(self) -> None:
        self._an_actor().kill()

    def pause_learner(self) -> None:
        self._pause(self.learner)

    def pause_host(self) -> None:
        self._pause(self._random.choice(self._hosts))

    def pause_actor(self) -> None:
        self._pause(self._an_actor())

    def cut_off_host(self) -> None:
        self._cut([self._random.choice(self._relays)])

    def cut_off_learner(self) -> None:
        self._cut(self._relays)

    def watch(self, seconds: float) -> None:
        """Let the run go on, and note its memory and its checkpoints each second."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for command in (self.learner, *self._hosts):
                if command.poll() is not None:
                    sys.exit(f"{' '.join(command.args)} exited with {command.returncode}")
                self._note_memory(command)
            self._read_checkpoints()
            time.sleep(1)

    def finish(self) -> None:
        for command in (self.learner, *self._hosts):
            command.terminate()
            command.wait(15)
        self._note_orphans(list(self.memory))
        self._read_checkpoints()

    def close(self) -> None:
        for command in (self.learner, *self._hosts):
            kill_tree(command)
        for relay in self._relays:
            relay.close()

    def _start(self, *arguments: object) -> psutil.Popen:
        with self.log.open("ab") as log:
            return psutil.Popen(impala(*arguments), stdout=log, stderr=log, env=os.environ | self._variables)

    def _start_learner(self) -> None:
        self.learner = self._start(
            "learner",
            f"--listen=127.0.0.1:{self._port}",
            f"--run={self.run}",
            f"--seed={self._seed}",
            f"--checkpoint-every={CHECKPOINT_EVERY}",
            f"--env={self._env}",
            "--frames=1B",
            "--algo=lib.soak_parts:Fragile",
        )
        began = time.time()
        status = self.run / "status.json"
        while not (status.exists() and status.stat().st_mtime > began) and self.learner.poll() is None:
            time.sleep(0.2)
        self._trains_since = time.time()

    def _start_host(self, index: int) -> psutil.Popen:
        return self._start("actor", "--connect", self._relays[index].address, "--name", f"host{index}")

    def _saved_frames(self) -> int:
        return max((int(path.stem) for path in self.run.glob("checkpoints/*")), default=0)

    def _order(self, fault: str) -> None:
        """Leave the file that makes soak_parts.py cause a fault."""
        order = self.run.with_name(fault)
        order.touch()
        while order.exists():
            self.watch(1)
        self.watch(5)  # For the learner to notice, before another fault ends it.

    def _an_actor(self) -> psutil.Process:
        host = self._random.choice(self._hosts)
        while True:
            for child in host.children():
                if child.name() != "sh":  # That is an actor's guard.
                    return child
            self.watch(1)

    def _kill(self, command: psutil.Popen) -> float:
        """Return the time at which it was stopped."""
        command.suspend()  # At once, because listing its children takes longer than a save.
        stopped_at = time.time()
        family = tree(command)
        command.kill()
        command.wait()
        self._note_orphans(family)
        return stopped_at

    def _pause(self, process: psutil.Process) -> None:
        process.suspend()
        self.watch(self._random.uniform(1, 20))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    def _cut(self, relays: list[Relay]) -> None:
        for relay in relays:
            relay.frozen = True
        self.watch(self._random.uniform(1, 20))
        for relay in relays:
            relay.frozen = False

    def _is_saving(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.run / ".partial").stat().st_size > _SMALLEST_CHECKPOINT
        return False

    def _wait_for_a_save(self) -> None:
        while not self._is_saving() and self.learner.poll() is None:
            time.sleep(0.0005)

    def _note_memory(self, command: psutil.Popen) -> None:
        for process in tree(command):
            samples = self.memory[process]  # Every process gets an entry, so that it can be found as an orphan.
            with contextlib.suppress(psutil.Error):
                if time.time() > process.create_time() + _SETTLING_SECONDS:
                    self.commands.setdefault(process, " ".join(process.cmdline()[1:4]))
                    samples.append(process.memory_info().rss)

    def _read_checkpoints(self) -> None:
        best = read_progress(self.run / "best.safetensors")
        if best and best.own_score is not None:
            self.best_scores.append(best.own_score)
        for path in sorted(self.run.glob("checkpoints/*")):
            with contextlib.suppress(FileNotFoundError):
                key = (path.name, path.stat().st_mtime_ns)
                if key not in self.sound_checkpoints:
                    self.sound_checkpoints[key] = _is_sound(path)

    def _note_orphans(self, processes: list[psutil.Process]) -> None:
        _, alive = psutil.wait_procs(processes, timeout=3)
        for process in alive:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    self.orphans.add(process)


def _is_sound(path: Path) -> bool:
    try:
        checkpoint = read_checkpoint(path)
        check_sound(checkpoint.state.tensors, checkpoint.state.roles.bounded)
    except (Damaged, Diverged):
        return not path.exists()  # The learner may have deleted it meanwhile.
    return checkpoint.progress.frames == int(path.stem)
