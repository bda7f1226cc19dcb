"""The limit: ale-py's vector env with random actions, in a process for each core. `--workers` is the screen's side."""

import multiprocessing
import time
from multiprocessing.sharedctypes import Synchronized

import numpy as np
from common import SKIP, read_options, report

from impala.config.schema import AtariConfig
from impala.envs.atari.ids import parse_atari_id
from impala.envs.atari.vector import emulators
from impala.system import machine

ENVS = 16


def play(rom: str, side: int, seed: int, frames: Synchronized) -> None:
    games = emulators(rom, AtariConfig(screen_size=side), ENVS, (1, side, side))
    games.reset(seed=seed)
    generator = np.random.default_rng(seed)
    while True:
        for actions in generator.integers(games.single_action_space.n, size=(8, ENVS)):
            games.step(actions)
        with frames.get_lock():
            frames.value += 8 * ENVS * SKIP


if __name__ == "__main__":
    options = read_options()
    frames = multiprocessing.Value("q")
    for core in range(machine.cores()):
        arguments = parse_atari_id(options.env).rom, int(options.workers), core * ENVS, frames
        multiprocessing.Process(target=play, args=arguments, daemon=True).start()
    while True:
        time.sleep(1)
        report(options, frames.value)
