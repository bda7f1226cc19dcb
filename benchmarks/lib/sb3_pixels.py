"""Trains Stable-Baselines3's PPO for pixels.py, and writes its episodes as a run folder has them.

Its settings are those of RL Baselines3 Zoo for Atari, with the rewards normalised instead of clipped.
"""

import json
import sys
from functools import partial
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from lib import wide_envs

ENVS = 8


class OneOfAPool(gymnasium.Env):
    """A pool of one env as a plain env. It adds each finished episode to `log`."""

    def __init__(self, factory, seed: int, log: dict) -> None:
        self._pool = factory(num_envs=1, seed=seed)
        self._log = log
        self.observation_space = self._pool.single_observation_space
        self.action_space = self._pool.single_action_space

    def reset(self, *, seed=None, options=None):
        self._score = 0.0
        observation, _ = self._pool.reset()
        return observation[0], {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self._pool.step(action[None])
        self._score += float(reward[0])
        self._log["frames"] += 1
        if terminated[0] or truncated[0]:
            self._log["episodes"].append({"frames": self._log["frames"], "score": self._score})
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def train(run: Path, env: str, seed: int, frames: int) -> None:
    torch.set_num_threads(1)
    log = {"frames": 0, "episodes": []}
    builders = [partial(OneOfAPool, getattr(wide_envs, env), ENVS * seed + index, log) for index in range(ENVS)]
    model = PPO(
        "CnnPolicy",
        VecNormalize(DummyVecEnv(builders), norm_obs=False),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        learning_rate=lambda left: 2.5e-4 * max(0, left),
        clip_range=lambda left: 0.1 * max(0, left),
        ent_coef=0.01,
        seed=seed,
    )
    model.learn(frames)
    run.mkdir(parents=True, exist_ok=True)
    (run / "episodes.jsonl").write_text("".join(f"{json.dumps(episode)}\n" for episode in log["episodes"]))
    (run / "summary.json").write_text(json.dumps({"status": "finished", "frames": log["frames"]}))


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
