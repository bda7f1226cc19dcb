"""Trains for half an hour while processes are killed, paused and cut off, training diverges and the disk fills.

    python benchmarks/soak.py --seed 1
    python benchmarks/soak.py --task cartpole --minutes 10  # with outliers too, which bytes cannot hold

The seed fixes the order and the timing of the faults. The learner is not ended in the last quarter, nor in the
last 4½ minutes, so that one process lives long enough to show a leak. It exits 1 if any check fails.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from processes import kill_tree, tree
from relay import Relay
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import impala
from impala.checkpoints.format import Damaged, label, read_checkpoint
from impala.errors import Diverged
from impala.evaluation.play import evaluate
from impala.learner.divergence import check_sound
from impala.wire.keys import TOKEN_VARIABLE, new_token

INTERVAL = 30  # Seconds between checkpoints.
TASKS = {"pong": ("Pong", 18), "cartpole": ("soak_parts:cartpole", 450)}  # The env, and the score that it must reach.
MAX_GROWTH = 1.1


class Soak:
    def __init__(self, folder: Path, seed: int, task: str) -> None:
        self.run, self.log = folder / "run", folder / "log"
        self.env, self.goal = TASKS[task]
        self.saved_on_signal: list[bool] = []
        self.survived_full_disk: list[bool] = []
        self.best_scores: list[float] = []  # As the best checkpoint claimed them, second by second.
        self.losses: list[float] = []  # Seconds of training, for each kill of the learner.
        self.torn_saves = self.bad_resumes = 0
        self.readable: dict[tuple[str, int], bool] = {}
        self.memory: defaultdict[psutil.Process, list[int]] = defaultdict(list)
        self.orphans: set[psutil.Process] = set()
        self._seed = seed
        self._chance = random.Random(seed)
        self._log = self.log.open("w")
        os.environ["SOAK_FOLDER"] = str(folder)  # Here too, for the best checkpoint plays in this process.
        self._variables = {
            TOKEN_VARIABLE: new_token(),
            "PYTHONPATH": str(Path(__file__).parent),
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.relays = [Relay(self._port) for _ in range(2)]
        self._start_learner()
        self.hosts = [self._start_host(index) for index in range(2)]

    def kill_learner(self) -> None:
        self._kill(self.learner)
        self.torn_saves += self._is_saving()
        saved_at = max((path.stat().st_mtime for path in self.run.glob("checkpoints/*")), default=0)
        self.losses.append(self._killed_at - max(saved_at, self._trains_since))
        saved = self._newest()
        self._start_learner()
        frames = [json.loads(line)["frames"] for line in (self.run / "metrics.jsonl").read_text().split("\n")[:-1]]
        self.bad_resumes += bool(saved) and saved not in frames  # Resuming from earlier would have cut that line.

    def kill_learner_as_it_saves(self) -> None:
        while not self._is_saving() and self.learner.poll() is None:
            time.sleep(0.0005)
        self.kill_learner()

    def signal_learner_as_it_saves(self) -> None:
        while not self._is_saving() and self.learner.poll() is None:
            time.sleep(0.0005)
        number = self._chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
        self.learner.send_signal(number)
        code, summary = self.learner.wait(30), json.loads((self.run / "summary.json").read_text())
        self.saved_on_signal.append(code == 128 + number and self._newest() == summary["frames"])
        self._start_learner()

    def fill_disk(self) -> None:
        """A limit on the size of its files, which cuts a write short as a full disk does."""
        saved = self._newest()
        self.learner.rlimit(psutil.RLIMIT_FSIZE, ((size := (self.run / "metrics.jsonl").stat().st_size + 100), size))
        self.survived_full_disk.append(self.learner.wait(2 * INTERVAL) == 1 and self._newest() >= saved)
        self._start_learner()

    def diverge(self) -> None:
        self._order("diverge")

    def show_outlier(self) -> None:
        self._order("outlier")

    def kill_host(self) -> None:
        self._kill(self.hosts[index := self._chance.randrange(2)])
        self.hosts[index] = self._start_host(index)

    def kill_actor(self) -> None:
        self._an_actor().kill()

    def pause_learner(self) -> None:
        self._pause(self.learner)

    def pause_host(self) -> None:
        self._pause(self._chance.choice(self.hosts))

    def pause_actor(self) -> None:
        self._pause(self._an_actor())

    def cut_off_host(self) -> None:
        self._cut([self._chance.choice(self.relays)])

    def cut_off_learner(self) -> None:
        self._cut(self.relays)

    def watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for command in (self.learner, *self.hosts):
                if command.poll() is not None:
                    sys.exit(f"{' '.join(command.args)} exited with {command.returncode}")
                for process in tree(command):
                    with contextlib.suppress(psutil.Error):
                        settled = time.time() > process.create_time() + 60
                        self.memory[process] += [process.memory_info().rss] * settled
            self._read_checkpoints()
            time.sleep(1)

    def finish(self) -> None:
        for command in (self.learner, *self.hosts):
            command.terminate()
            command.wait(15)
        self._note_orphans(list(self.memory))
        self._read_checkpoints()

    def close(self) -> None:
        for command in (self.learner, *self.hosts):
            kill_tree(command)
        for relay in self.relays:
            relay.close()

    def _start(self, *arguments: object) -> psutil.Popen:
        command = [sys.executable, "-m", "impala", *map(str, arguments)]
        return psutil.Popen(command, stdout=self._log, stderr=self._log, env=os.environ | self._variables)

    def _start_learner(self) -> None:
        flags = "--run", self.run, "--seed", self._seed, "--checkpoint-every", INTERVAL, "--frames", "1B"
        flags += "--env", self.env, "--algo", "soak_parts:Fragile"
        self.learner, began = self._start("learner", "--listen", f"127.0.0.1:{self._port}", *flags), time.time()
        status = self.run / "status.json"
        while not (status.exists() and status.stat().st_mtime > began) and self.learner.poll() is None:
            time.sleep(0.2)
        self._trains_since = time.time()

    def _start_host(self, index: int) -> psutil.Popen:
        return self._start("actor", "--connect", self.relays[index].address, "--name", f"host{index}")

    def _newest(self) -> int:
        return max((int(path.stem) for path in self.run.glob("checkpoints/*")), default=0)

    def _order(self, fault: str) -> None:
        (order := self.run.with_name(fault)).touch()
        while order.exists():
            self.watch(1)
        self.watch(5)  # For the learner to notice, before another fault ends it.

    def _an_actor(self) -> psutil.Process:
        host = self._chance.choice(self.hosts)
        while not (actors := [child for child in host.children() if child.name() != "sh"]):
            self.watch(1)
        return actors[0]

    def _kill(self, command: psutil.Popen) -> None:
        command.suspend()  # At once, for listing its children takes longer than a save.
        self._killed_at, family = time.time(), tree(command)
        command.kill()
        command.wait()
        self._note_orphans(family)

    def _pause(self, process: psutil.Process) -> None:
        process.suspend()
        self.watch(self._chance.uniform(1, 20))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    def _cut(self, relays: list[Relay]) -> None:
        for relay in relays:
            relay.frozen = True
        self.watch(self._chance.uniform(1, 20))
        for relay in relays:
            relay.frozen = False

    def _is_saving(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.run / ".partial").stat().st_size > 20_000  # The other files written that way are smaller.
        return False

    def _read_checkpoints(self) -> None:
        if best := label(self.run / "best.safetensors"):
            self.best_scores.append(best.own_score)
        for path in sorted(self.run.glob("checkpoints/*")):
            with contextlib.suppress(FileNotFoundError):
                if (key := (path.name, path.stat().st_mtime_ns)) not in self.readable:
                    try:
                        check_sound((checkpoint := read_checkpoint(path)).tensors)
                        self.readable[key] = checkpoint.progress.frames == int(path.stem)
                    except (Damaged, Diverged):
                        self.readable[key] = not path.exists()

    def _note_orphans(self, processes: list[psutil.Process]) -> None:
        for process in psutil.wait_procs(processes, timeout=3)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.orphans |= set() if process.status() == psutil.STATUS_ZOMBIE else {process}


LEARNER_KILLS = [Soak.kill_learner, Soak.kill_learner_as_it_saves, Soak.signal_learner_as_it_saves, Soak.fill_disk]
OTHER_FAULTS = [Soak.kill_host, Soak.kill_actor, Soak.pause_learner, Soak.pause_host, Soak.pause_actor]
OTHER_FAULTS += [Soak.cut_off_host, Soak.cut_off_learner, Soak.diverge]


def verdicts(soak: Soak, done: Counter) -> list[tuple[bool, str]]:
    logs = [
        [json.loads(line) for line in (soak.run / f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "episodes")
    ]
    events = EventAccumulator(str(soak.run / "tensorboard"), size_guidance={"scalars": 0}, purge_orphaned_data=False)
    series = [[point.step for point in events.Scalars(tag)] for tag in events.Reload().Tags()["scalars"]]
    series += [[line[key] for line in lines] for lines in logs for key in ("frames", "seconds")]
    growth = {
        process: statistics.median(sizes[-30:]) / statistics.median(sizes[:30])
        for process, sizes in soak.memory.items()
        if len(sizes) >= 120
    }
    last, worst = logs[0][-1], max(soak.losses, default=0)
    log, best = soak.log.read_text(), impala.load_policy(soak.run, best=True)
    fresh = evaluate(best, best.make_env(), episodes=10, greedy=False, max_steps=27_000, seed=0)
    said = {"diverge": log.count("training has diverged"), "show_outlier": log.count("sent an observation of")}
    claimed, signals, disks = soak.best_scores, soak.saved_on_signal, soak.survived_full_disk
    return [
        (fresh.mean >= soak.goal, f"the best checkpoint claims {claimed[-1]:.4g}, and scores {fresh.mean:.4g}"),
        (claimed == sorted(claimed), "no best checkpoint gave way to a worse one"),
        (bool(signals) and all(signals), f"{sum(signals)} of {len(signals)} signals during a save ended saved"),
        (bool(disks) and all(disks), f"{sum(disks)} of {len(disks)} full disks ended clearly, the checkpoint kept"),
        *((count == done[fault], f"{count} of {done[fault]} × {fault} announced") for fault, count in said.items()),
        ((last["score"] or 0) >= soak.goal, f"score {last['score']} at {last['frames'] / 1e6:.2f}M frames"),
        (all(soak.readable.values()), f"{sum(soak.readable.values())} of {len(soak.readable)} checkpoints sound"),
        (soak.torn_saves > 0, f"{soak.torn_saves} of {len(soak.losses)} kills of the learner left a save unfinished"),
        (worst <= INTERVAL, f"at most {worst:.1f} s lost to a kill, with a checkpoint every {INTERVAL} s"),
        (not soak.bad_resumes, f"{soak.bad_resumes} starts did not go on from the newest checkpoint"),
        (all(values == sorted(values) for values in series), f"{len(series)} series in order"),
        (
            soak.learner in growth and max(growth.values()) <= MAX_GROWTH,
            f"memory grew by {growth.get(soak.learner, 0) - 1:.1%} in the last learner, "
            f"and by at most {max(growth.values(), default=0) - 1:.1%} in {len(growth)} long-lived processes",
        ),
        (not soak.orphans, f"{len(soak.orphans)} orphans of {len(soak.memory)} processes"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--task", choices=TASKS, default="pong")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--folder", type=Path, default=Path("runs/soak"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    chance, done, began = random.Random(options.seed), Counter(), time.monotonic()
    kinds = LEARNER_KILLS + OTHER_FAULTS + [Soak.show_outlier] * (options.task == "cartpole")
    deck = itertools.chain.from_iterable(chance.sample(kinds, len(kinds)) for _ in itertools.count())

    with contextlib.closing(Soak(options.folder, options.seed, options.task)) as soak:
        while (share := (time.monotonic() - began) / (60 * options.minutes)) < 1:
            fault = next(
                fault for fault in deck if share < min(0.75, 1 - 4.5 / options.minutes) or fault not in LEARNER_KILLS
            )
            soak.watch(chance.uniform(10, 50) * min(1, options.minutes / 30) ** 2)
            print(f"{time.monotonic() - began:5.0f} s  {fault.__name__}", file=sys.stderr, flush=True)
            fault(soak)
            done[fault.__name__] += 1
        soak.finish()
    print(f"{done.total()} faults: {dict(done)}")
    for holds, text in (results := verdicts(soak, done)):
        print(f"{'holds' if holds else 'FAILS'}: {text}")
    sys.exit(not all(holds for holds, _ in results))


if __name__ == "__main__":
    main()
