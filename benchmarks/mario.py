"""Compares the distance of a Mario run's last episodes with that of random play. Needs the `mario` extra.

impala train --preset mario --max-time 20m --run runs/mario
python benchmarks/mario.py runs/mario
"""

import statistics
import sys
from pathlib import Path

from lib.common import read_lines

from impala.envs.mario import Mario

EPISODES = 30


def random_distance(env: Mario) -> float:
    env.reset()
    while True:
        _, _, terminated, truncated, info = env.step(int(env.action_space.sample()))
        if terminated or truncated:
            return float(info["x_pos"])


def main(run: Path) -> None:
    episodes = read_lines(run / "episodes.jsonl")
    trained = [episode["info"]["x_pos"] for episode in episodes[-EPISODES:]]
    env = Mario()
    env.action_space.seed(0)
    random = [random_distance(env) for _ in range(EPISODES)]
    for name, distances in [("trained", trained), ("random", random)]:
        error = statistics.stdev(distances) / len(distances) ** 0.5
        print(f"{name:8}{statistics.fmean(distances):.0f} ± {error:.0f}, furthest {max(distances):.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
