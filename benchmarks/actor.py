"""Compares one actor, policy included, with ale-py's bare vector env, which has no policy, for each CPU second.

    python benchmarks/actor.py --games Pong BeamRider --envs 8 1

The two take short turns in one process. The actor also encodes each unroll, and takes up weights twice in it, as it
would in a fleet. The vector env takes random actions in 8 envs on one worker thread, and gives stacks of four frames.
"""

import statistics
import time

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from lib.common import make_parser, print_head, print_row

from impala.actor.factory import ActorParts, make_actor
from impala.algorithms.registry import make_agent
from impala.build.resolve import resolve
from impala.envs.atari.ids import parse_atari_id
from impala.system import machine

STEPS_A_TURN = 1024


def time_actor(parts: ActorParts, weights: bytes, unroll: int) -> float:
    """Return the steps for each CPU second."""
    began = time.process_time()
    steps = 0
    while steps < STEPS_A_TURN:
        for row, played in enumerate(parts.actor.play()):
            if row % (unroll // 2) == 0:
                parts.load_weights(weights)
            steps += played
        parts.encode_unroll()
    return steps / (time.process_time() - began)


def time_vector_env(games: AtariVectorEnv) -> float:
    shape = (STEPS_A_TURN // games.num_envs, games.num_envs)
    actions = np.random.default_rng().integers(games.single_action_space.n, size=shape)
    began = time.process_time()
    for row in actions:
        games.step(row)
    return actions.size / (time.process_time() - began)


def compare(game: str, envs: int, turns: int) -> None:
    config, spec, _ = resolve({"env": game, "fleet": {"envs": envs}}, "cpu")
    parts = make_actor(config, spec, seed=0)
    weights = parts.weights_codec.encode(make_agent(config, spec).state_dict())
    games = AtariVectorEnv(parse_atari_id(config.env).rom, 8, num_threads=1)
    games.reset(seed=0)
    pairs = [(time_actor(parts, weights, config.fleet.unroll), time_vector_env(games)) for _ in range(turns + 1)]
    actor, bare = np.array(pairs[1:]).T * spec.frame_skip  # The first turn warms up.
    ratios = actor / bare
    medians = [f"{statistics.median(rates):,.0f}" for rates in (actor, bare)]
    print_row(game, envs, *medians, f"{statistics.median(ratios):.2f}", f"{ratios.min():.2f}–{ratios.max():.2f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--games", nargs="+", default=["Pong", "BeamRider"])
    parser.add_argument("--envs", nargs="+", type=int, default=[8, 1], help="the actor's; the vector env always has 8")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.reuse_freed_memory()
    print_head("Game", "Envs", "Actor's frames/s", "Bare env's", "Ratio", "Range")
    for game in options.games:
        for envs in options.envs:
            compare(game, envs, options.turns)


if __name__ == "__main__":
    main()
