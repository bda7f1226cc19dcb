"""Trains games by self-play with the defaults, and plays each result against a reference that it has never met.

    python benchmarks/games.py --runs runs/games --seeds 1 2 3
    python benchmarks/games.py --runs runs/games --games connect-four --frames 2M --serial

Runs are kept under --runs, so the same command goes on where it was stopped. Flags that it does not know go to
`impala train`.
"""

import json
import subprocess
import sys
from pathlib import Path

from lib.common import BENCHMARKS, impala, make_parser, print_head, print_row, read_json
from lib.players import exploitability

from impala import load_policy

RPS = "lib.players:BiasedRockPaperScissors"
TRAINING = {
    "tic-tac-toe": ["--env", "pettingzoo.classic.tictactoe_v3:env", "--frames", "1M"],
    "connect-four": ["--env", "pettingzoo.classic.connect_four_v3:env", "--max-time", "20m"],
    "rps-pool": ["--env", RPS, "--frames", "100k", "--opponent", "pool"],
    "rps-self": ["--env", RPS, "--frames", "100k", "--opponent", "self"],
}
REFERENCES = {"tic-tac-toe": "lib.players:perfect_tictactoe", "connect-four": "lib.players:connect_four_two_ahead"}


def train(game: str, seed: str, run: Path, flags: list[str]) -> dict:
    summary = run / "summary.json"
    if not summary.exists() or read_json(summary)["status"] in ("interrupted", "failed"):
        command = impala("train", *TRAINING[game], "--seed", seed, "--run", run, *flags)
        subprocess.run(command, stdout=sys.stderr, check=True, cwd=BENCHMARKS)
    return read_json(summary)


def judge(game: str, run: Path, episodes: int) -> str:
    if game not in REFERENCES:
        odds = load_policy(run, trust=True).probabilities(0)
        return f"plays {', '.join(f'{odd:.2f}' for odd in odds)}; exploitable by {exploitability(odds):.3f}"
    command = impala("eval", run, "--against", REFERENCES[game], "--greedy", "--episodes", episodes, "--json")
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=BENCHMARKS).stdout)
    tallies = [f"{seat['wins']}–{seat['draws']}–{seat['losses']}" for seat in result["seats"].values()]
    return f"won–drawn–lost {tallies[0]} moving first, {tallies[1]} second"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--games", nargs="+", choices=TRAINING, default=list(TRAINING))
    parser.add_argument("--seeds", nargs="+", default=["1"])
    parser.add_argument("--episodes", type=int, default=1000, help="Games against the reference.")
    options, flags = parser.parse_known_args()
    print_head("Game", "Seed", "Frames", "Seconds", "Result")
    for game in options.games:
        for seed in options.seeds:
            run = options.runs.absolute() / f"{game}-{seed}"
            summary = train(game, seed, run, flags)
            print_row(
                game, seed, f"{summary['frames']:,}", f"{summary['seconds']:.0f}", judge(game, run, options.episodes)
            )


if __name__ == "__main__":
    main()
