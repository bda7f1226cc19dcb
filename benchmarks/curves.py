"""Trains with the defaults, one run after another, then prints a table and draws the curves.

    python benchmarks/curves.py --seeds 1 2 3 --stop-at-score 18 --chart pong.png
    python benchmarks/curves.py --envs Breakout Boxing Qbert --frames 3M

Flags that it does not know go to `impala train`. Runs that are already complete are only read.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from processes import memory

Run = dict[str, Any]


def train(folder: Path, flags: list[str]) -> None:
    """Run the real command, and keep the memory of all its processes beside its logs."""
    command = psutil.Popen([sys.executable, "-m", "impala", "train", "--run", str(folder), *flags])
    samples = []
    while command.poll() is None:
        time.sleep(5)
        samples.append(memory(command))
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    (folder / "memory.json").write_text(json.dumps(samples))


def read(folder: Path) -> Run:
    run = json.loads((folder / "summary.json").read_text())
    for name in ("metrics", "episodes"):
        run[name] = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    return run | {"name": folder.name, "memory": json.loads((folder / "memory.json").read_text())}


def print_table(runs: list[Run]) -> None:
    print("| Run | First 20 games | Last 20 games | Frames | Seconds | Frames/s | Bytes a step | GB, early and late |")
    print("|---|---|---|---|---|---|---|---|")
    for run in runs:
        first = statistics.fmean(episode["score"] for episode in run["episodes"][:20])
        early, late = run["memory"][len(run["memory"]) // 4], run["memory"][-2]
        print(
            f"| {run['name']} | {first:.1f} | {run['score']:.1f} | {run['frames'] / 1e6:.2f}M | {run['seconds']:.0f} "
            f"| {run['frames'] / run['seconds']:,.0f} | {run['bytes_received'] / run['frames'] * 4:.0f} "
            f"| {early / 1e9:.2f}, {late / 1e9:.2f} |"
        )
    frames, seconds = (statistics.median(run[key] for run in runs) for key in ("frames", "seconds"))
    print(f"\nMedian: {frames / 1e6:.2f}M frames, {seconds:.0f} s, on {runs[0]['hardware']}")


def draw(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for axis, key, unit, label in zip(
        axes, ("seconds", "frames"), (60, 1e6), ("minutes", "million frames"), strict=True
    ):
        for run in runs:
            lines = [line for line in run["metrics"] if line["score"] is not None]
            axis.plot([line[key] / unit for line in lines], [line["score"] for line in lines], label=run["name"])
        axis.set(xlabel=label, xlim=0)
        axis.grid(alpha=0.3)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="mean score of the last 20 games")
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", nargs="+", default=["Pong"], help="Atari games")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--folder", type=Path, default=Path("runs/curves"))
    parser.add_argument("--chart", type=Path)
    options, flags = parser.parse_known_args()

    runs = []
    for env in options.envs:
        for seed in options.seeds:
            folder = options.folder / f"{env.replace('/', '-')} seed {seed}"
            if not (folder / "memory.json").exists():
                train(folder, ["--env", env, "--seed", str(seed), *flags])
            runs.append(read(folder))
    print_table(runs)
    if options.chart:
        draw(runs, options.chart)


if __name__ == "__main__":
    main()
