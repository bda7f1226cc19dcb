"""Runs that a benchmark keeps, so that it goes on where it stopped when it is started again."""

import hashlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

from lib.common import BENCHMARKS, impala, read_json, read_lines


def folder_for(parent: Path, flags: list[str]) -> Path:
    """Give each set of flags a folder of its own, so that runs with other settings are never resumed or reported."""
    return parent.absolute() / hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:8]


def train(run: Path, flags: list[str]) -> None:
    """Start or resume a run, unless it has finished. Its env may be a factory in `lib`."""
    if not has_finished(run):
        command = impala("train", "--run", run, "--trust", *flags)
        if subprocess.run(command, stdout=sys.stderr, cwd=BENCHMARKS).returncode:
            print(f"{run} failed", file=sys.stderr)


def has_finished(run: Path) -> bool:
    summary = run / "summary.json"
    return summary.exists() and read_json(summary)["status"] == "finished"


def late_score(run: Path) -> float | None:
    """Return the mean of the episodes in a finished run's last tenth, or None if there are none."""
    if not has_finished(run):
        return None
    start = 0.9 * read_json(run / "summary.json")["frames"]
    scores = [episode["score"] for episode in read_lines(run / "episodes.jsonl") if episode["frames"] > start]
    return statistics.fmean(scores) if scores else None


def mean_of_all(scores: list[float | None]) -> float | None:
    """A mean of only the seeds that have finished would not be the figure that was asked for."""
    return None if None in scores else statistics.fmean(scores)


def score_cell(score: float | None) -> str:
    if score is None:
        return "–"
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}"
