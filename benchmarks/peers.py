"""Runs impala-rl and three peers in turns, and prints the tables of docs/performance.md.

    python benchmarks/peers.py --chart peers.png

The peers are installed from the package index into environments of their own, about 6 GB each. On two cores each table
takes 25 to 60 minutes, and nothing else should run meanwhile. Runs that are already in the folder are only read, so
remove runs/peers/runs after a change to the code.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from curves import draw
from lib.common import BENCHMARKS, first_after_each_update, make_parser, print_head, print_row, read_lines
from lib.processes import kill_tree, memory

from impala.system import machine

WARM_UP = 4.0  # Seconds after the first trained frame that do not count.
GAMES = ("Pong", "BeamRider")  # A still screen, and a busy one. The runs to a score are on the first.
GOAL = 18
CORES = machine.cores()
WORKERS = max(count for count in (1, 2, 4, 8) if count <= CORES)  # Sample Factory's must divide its batch.
LONGEST_TURN = 300  # Seconds.


class System(NamedTuple):
    name: str
    script: str = ""  # In contestants/; none for impala-rl.
    choices: tuple[str, ...] = ("",)  # Its worker settings, or impala-rl's flags. The fastest is used.
    packages: tuple[str, ...] = ()
    own_choices: tuple[str, ...] = ()  # Those that suit its recommended settings, which fix its number of envs.


class Run(NamedTuple):
    lines: list[dict]
    memory: int  # The peak, in bytes.

    @property
    def steady(self) -> list[dict]:
        """The first line at each count of frames, once the warm-up is over."""
        firsts = first_after_each_update(self.lines)
        return [line for line in firsts if line["seconds"] >= firsts[0]["seconds"] + WARM_UP]

    def span(self, key: str) -> float:
        return self.steady[-1][key] - self.steady[0][key] if self.steady else 0

    @property
    def rate(self) -> float:
        return self.span("frames") / self.span("seconds")

    @property
    def is_solved(self) -> bool:
        return bool(self.lines) and (self.lines[-1]["score"] or 0) >= GOAL


# It needs torch.jit.script.
SAMPLE_FACTORY = ("sample-factory==2.1.1", "ale-py==0.12.1", "envpool==1.2.5", "numpy<2", "torch<2.16")
PEERS = (
    System(
        "Stable-Baselines3 2.9.2 PPO",
        "sb3_ppo.py",
        (f"one-process,16,{CORES}", f"subprocesses,8,{CORES}"),  # Kind, envs, threads.
        ("stable-baselines3==2.9.2", "ale-py==0.12.1", "opencv-python-headless"),
        (f"one-process,8,{CORES}",),
    ),
    System(
        "Sample Factory 2.1.1 APPO",
        "sf_appo.py",
        ("serial,1,16", "async,1,16", f"async,{WORKERS},8"),  # Mode, workers, envs for each.
        SAMPLE_FACTORY,
        ("serial,1,8", f"async,{WORKERS},{8 // WORKERS}"),
    ),
    System(
        "Sample Factory 2.1.1 APPO on EnvPool 1.2.5",
        "sf_envpool.py",
        ("serial,1,16", "async,1,16", f"async,{WORKERS},8"),
        SAMPLE_FACTORY,
    ),
    System(
        "RLlib 2.61 IMPALA",
        "rllib_impala.py",
        ("0,4,0", "1,4,0", f"{CORES},4,0"),  # Env runners, envs for each, remote learners.
        ("ray[rllib]==2.61.0", "torch", "ale-py==0.12.1", "opencv-python-headless"),
        (f"{CORES},5,0",),
    ),
)
LIKE_THE_PEERS = (
    "--model.torso nature --model.layer-norm false --model.normalize-input false --optim.name adam"
    " --model.center-features false --optim.decay-frames 0 --loss.self-prediction 0 --loss.advantage-lam 1"
    " --optim.policy-lr-factor 1 --optim.passes 1 --optim.lr 2.5e-4 --optim.segment 128"
    " --fleet.batch 16 --fleet.envs 16 --model.precision fp32"
)
OURS = System("impala-rl", choices=(LIKE_THE_PEERS,))


class Arena:
    """Installs and runs the systems, and keeps their results in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def run(self, system: System, choice: str, label: str, is_over: Callable[[Run, float], bool], *flags: str) -> Run:
        """Start a system, and end it once `is_over` holds for its run so far and its seconds."""
        folder = self._folder / "runs" / f"{system.name}, {label}, {zlib.crc32(repr((choice, flags)).encode()):x}"
        result = folder / "result.json"
        if result.exists():
            return Run(*json.loads(result.read_text()))
        python = self._python(system)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        began = time.time()
        if system.script:
            script = BENCHMARKS / "contestants" / system.script
            arguments = [str(script), "--workers", choice, "--began", str(began)]
        else:
            arguments = ["-m", "impala", "train", "--device", "cpu", *choice.split()]
        with (folder / "log").open("w") as log:
            command = [python, *arguments, "--run", str(folder), *flags]
            process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"})
        run = Run(lines=[], memory=0)
        try:
            while not is_over(run, time.time() - began):
                if process.poll() is not None:
                    sys.exit(f"{system.name} ended early; see {folder / 'log'}")
                peak = max(run.memory, memory(process))
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(2)
                run = Run(read_lines(folder / "metrics.jsonl"), peak)
        finally:
            kill_tree(process)
        result.write_text(json.dumps(run))
        print(f"{folder.name}: done", file=sys.stderr)
        return run

    def timed(self, system: System, choice: str, label: str, seconds: float, *flags: str) -> Run:
        def is_over(run: Run, took: float) -> bool:
            if took > LONGEST_TURN + seconds:
                sys.exit(f"{system.name} trains on nothing with {choice!r}; see its log in {self._folder}")
            return run.span("seconds") >= seconds

        return self.run(system, choice, f"{label} of {seconds:g} s", is_over, *flags)

    def best_choice(self, system: System, *flags: str) -> str:
        if len(system.choices) == 1:
            return system.choices[0]
        return max(system.choices, key=lambda choice: self.timed(system, choice, f"{choice}, trial", 6, *flags).rate)

    def _python(self, system: System) -> str:
        if not system.packages:
            return sys.executable
        home = self._folder / "environments" / re.split(r"\W", system.packages[0])[0]
        if not (home / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([home / "bin/pip", "install", "--quiet", *system.packages], check=True)
            (home / "installed").touch()
        return str(home / "bin/python")


def speed(arena: Arena, game: str, seconds: float, turns: int) -> None:
    systems = [*PEERS, OURS]
    choices = {system: arena.best_choice(system, "--env", GAMES[0]) for system in systems}
    runs: dict[System, list[Run]] = {system: [] for system in choices}
    for turn in range(1, turns + 1):
        for system, choice in choices.items():
            runs[system].append(arena.timed(system, choice, f"turn {turn}", seconds, "--env", game))
    rates = {system: statistics.median(run.rate for run in runs[system]) for system in runs}
    fastest = max(rates[peer] for peer in PEERS)
    print_head(game, "Workers", "Frames/s", "Range", "× the fastest peer", "Peak GB")
    for system, rate in rates.items():
        low = min(run.rate for run in runs[system])
        high = max(run.rate for run in runs[system])
        print_row(
            system.name,
            choices[system] if system in PEERS else "",
            f"{rate:,.0f}",
            f"{low:,.0f}–{high:,.0f}",
            f"{rate / fastest:.2f}",
            f"{max(run.memory for run in runs[system]) / 1e9:.2f}",
        )


def score(arena: Arena, chart: Path | None, patience: float, seeds: list[str], settings: list[str]) -> None:
    curves = []

    def row(name: str, run: Run) -> None:
        curves.append({"name": name, "metrics": run.lines})
        last = run.lines[-1]
        ending = "no game" if last["score"] is None else f"{last['score']:+.1f}"
        if not run.is_solved:
            ending += ", cut off"
        print_row(name, f"{last['seconds']:.0f}", f"{last['frames'] / 1e6:.2f}M", ending)

    print_head("System", "Seconds", "Frames", "Score")
    times = []
    for seed in seeds:
        flags = "--seed", seed, "--stop-at-score", str(GOAL), *settings
        run = arena.run(System("impala-rl"), "", f"seed {seed}", lambda run, _: run.is_solved, *flags)
        times.append(run.lines[-1]["seconds"])
        row(f"impala-rl, seed {seed}", run)
    limit = patience * statistics.median(times)
    for peer in PEERS:
        if not peer.own_choices:
            continue
        choice = arena.best_choice(peer._replace(choices=peer.own_choices), "--recommended")
        run = arena.run(peer, choice, "score", lambda run, took: run.is_solved or took > limit, "--recommended")
        row(peer.name, run)
    if chart:
        draw(curves, chart)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=["speed", "score"])
    parser.add_argument("--seconds", type=float, default=30, help="how long each turn's speed is measured")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--patience", type=float, default=3, help="a peer gets this many times impala-rl's time")
    parser.add_argument("--seeds", nargs="+", default=["701", "702", "703"], help="of impala-rl's runs to a score")
    parser.add_argument("--folder", type=Path, default=Path("runs/peers"))
    parser.add_argument("--chart", type=Path, help="where to draw the scores")
    parser.add_argument("settings", nargs="*", help="after --, flags for impala-rl's runs to a score")
    options = parser.parse_args()
    print(f"{CORES} cores of {machine.cpu_name()}, {'with' if machine.has_native_bf16() else 'without'} bfloat16\n")
    if options.only != "score":
        for game in GAMES:
            speed(Arena(options.folder), game, options.seconds, options.turns)
            print()
    if options.only != "speed":
        score(Arena(options.folder), options.chart, options.patience, options.seeds, options.settings)


if __name__ == "__main__":
    main()
