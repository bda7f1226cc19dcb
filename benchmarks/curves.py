"""Trains with the defaults, one run after another, then prints a table and draws the curves.

    python benchmarks/curves.py --seeds 1 2 3 --stop-at-score 18 --chart pong.png
    python benchmarks/curves.py --envs Breakout Boxing Qbert --frames 3M

Flags that it does not know go to `impala train`. Runs that are already complete are only read.
"""

import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil
from lib.common import impala, make_parser, print_head, print_row, read_json, read_lines
from lib.processes import memory

FRAME_SKIP = 4

Run = dict[str, Any]  # Its summary, with its name, metrics, episodes and samples of memory.


def train(folder: Path, flags: list[str]) -> None:
    """Run the real command, and keep the memory of all its processes beside its logs."""
    command = psutil.Popen(impala("train", "--run", folder, *flags))
    samples = []
    while command.poll() is None:
        time.sleep(5)
        samples.append(memory(command))
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    (folder / "memory.json").write_text(json.dumps(samples))


def read(folder: Path) -> Run:
    return read_json(folder / "summary.json") | {
        "name": folder.name,
        "metrics": read_lines(folder / "metrics.jsonl"),
        "episodes": read_lines(folder / "episodes.jsonl"),
        "memory": read_json(folder / "memory.json"),
    }


def print_table(runs: list[Run]) -> None:
    print_head(
        "Run", "First 20 games", "Last 20 games", "Frames", "Seconds", "Frames/s", "Bytes a step", "GB, early and late"
    )
    for run in runs:
        first_score = statistics.fmean(episode["score"] for episode in run["episodes"][:20])
        early_memory = run["memory"][len(run["memory"]) // 4]
        late_memory = run["memory"][-2]  # The last sample may be from after the run's end.
        print_row(
            run["name"],
            f"{first_score:.1f}",
            f"{run['score']:.1f}",
            f"{run['frames'] / 1e6:.2f}M",
            f"{run['seconds']:.0f}",
            f"{run['frames'] / run['seconds']:,.0f}",
            f"{run['bytes_received'] / run['frames'] * FRAME_SKIP:.0f}",
            f"{early_memory / 1e9:.2f}, {late_memory / 1e9:.2f}",
        )
    frames = statistics.median(run["frames"] for run in runs)
    seconds = statistics.median(run["seconds"] for run in runs)
    print(f"\nMedian: {frames / 1e6:.2f}M frames, {seconds:.0f} s, on {runs[0]['hardware']}")


def draw(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_time, by_frames = figure.subplots(1, 2, sharey=True)
    for axes, key, unit, label in [(by_time, "seconds", 60, "minutes"), (by_frames, "frames", 1e6, "million frames")]:
        for run in runs:
            lines = [line for line in run["metrics"] if line["score"] is not None]
            axes.plot([line[key] / unit for line in lines], [line["score"] for line in lines], label=run["name"])
        axes.set(xlabel=label, xlim=0)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    by_time.set(ylabel="mean score of the last 20 games")
    figure.legend(handles=by_time.lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = make_parser(__doc__)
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
