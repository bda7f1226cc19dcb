"""The limit: ale-py's vector env with random actions, in a process for each core. `--workers` is the screen's side."""

import multiprocessing
import time
from multiprocessing.sharedctypes import Synchronized

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from common import SKIP, read_options, report

from impala.envs.atari.ids import parse_atari_id
from impala.system import machine

ENVS = 16


def play(rom: str, side: int, seed: int, frames: Synchronized) -> None:
    games = AtariVectorEnv(rom, ENVS, num_threads=1, stack_num=1, img_height=side, img_width=side)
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
