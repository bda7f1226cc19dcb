"""Trains on Atari games one after another, and prints their scores beside those of published agents.

    python benchmarks/suite.py --seed 1                      # the suite: six games, 2M frames each
    python benchmarks/suite.py --games pong BeamRider --frames 4M
    python benchmarks/suite.py --games all                   # all 57

Start it again with the same flags to resume. Flags that it does not know go to `impala train`.

A score is the mean of a run's last 20 games, with sticky actions. Its human-normalised form is
(score − random) ÷ (human − random). The suite's figure is the mean of those, each capped at 100%.

In atari-published.csv, ppo and dreamerv3 are from the score files of github.com/danijar/dreamerv3. iqn, iqn_resnet and
rainbow are from the baselines of github.com/google/dopamine, as the mean over that million frames.
"""

import argparse
import csv
import hashlib
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from impala.config.units import format_count, parse_count
from impala.envs.atari.ids import parse_atari_id
from impala.envs.multitask import human_normalized, human_ranges
from impala.errors import UsageError
from impala.system.text import suggest

SUITE = ["boxing", "breakout", "qbert", "space_invaders", "ms_pacman", "gopher"]
OURS = "impala-rl"

with Path(__file__).with_name("atari-published.csv").open(newline="") as file:
    PUBLISHED = list(csv.DictReader(file))
RANGES = human_ranges()


def games(name: str) -> list[str]:
    if name.lower() == "all":
        return list(RANGES)
    try:
        found = parse_atari_id(name)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if found is None or found.rom not in RANGES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of the 57 games{suggest(name, RANGES)}")
    return [found.rom]


def train(game: str, folder: Path, flags: list[str]) -> float | None:
    """The command resumes a run that was cut short, and leaves a finished one alone."""
    command = [sys.executable, "-m", "impala", "train", "--env", f"ALE/{game}-v5", "--run", str(folder / game), *flags]
    if code := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(code)
    return json.loads((folder / game / "summary.json").read_text())["score"]


def table(ours: dict[str, float | None], frames: int) -> list[str]:
    marks = [name.removeprefix("at_") for name in PUBLISHED[0] if name.startswith("at_")]
    mark = min(marks, key=lambda mark: abs(math.log(parse_count(mark) / frames)))
    agents = defaultdict(dict, {OURS: {game: score for game, score in ours.items() if score is not None}})
    for row in PUBLISHED:
        if row["game"] in ours and row[f"at_{mark}"]:
            agents[row["agent"]][row["game"]] = float(row[f"at_{mark}"])
    shares = [{game: human_normalized(game, score) for game, score in scores.items()} for scores in agents.values()]

    rows = [["Game", *agents]]
    for game in ours:
        pairs = zip(agents.values(), shares, strict=True)
        rows.append([game, *(f"{raw[game]:,.1f} ({share[game]:.0f}%)" if game in raw else "–" for raw, share in pairs)])
    metrics = {"Capped mean": lambda each: statistics.fmean(min(100, x) for x in each), "Median": statistics.median}
    for name, figure in metrics.items():  # Only of an agent that has a score in every game.
        rows.append([name, *(f"{figure(share.values()):.1f}%" if len(share) == len(ours) else "–" for share in shares)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    caveat = (
        f"{OURS} is at {format_count(frames)} frames, and the others at {mark}. They were set up for 200M, so a run"
    )
    return [
        lines[0],
        "|---" * len(rows[0]) + "|",
        *lines[1:],
        "",
        f"{caveat} whose rate falls to zero has an advantage.",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--games", nargs="+", type=games, default=[SUITE], metavar="GAME")
    parser.add_argument("--frames", type=parse_count, default=2_000_000)
    parser.add_argument("--folder", type=Path, default=Path("runs/suite"), help="Each set of flags has a folder in it.")
    options, flags = parser.parse_known_args()
    flags = [f"--frames={options.frames}", *flags]
    folder = options.folder / hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:8]
    chosen = dict.fromkeys(game for names in options.games for game in names)
    print(*table({game: train(game, folder, flags) for game in chosen}, options.frames), sep="\n")


if __name__ == "__main__":
    main()
