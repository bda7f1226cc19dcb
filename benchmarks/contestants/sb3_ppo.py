"""Stable-Baselines3's PPO. The recommended settings are those of RL Baselines3 Zoo for Atari."""

import ale_py
import gymnasium
import torch
from common import SKIP, read_options, report
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

gymnasium.register_envs(ale_py)


class Reporter(BaseCallback):
    def _on_rollout_start(self) -> None:  # Every step so far has been trained on.
        report(options, self.num_timesteps * SKIP, (game["r"] for game in self.model.ep_info_buffer))

    def _on_step(self) -> bool:
        return True


if __name__ == "__main__":
    options = read_options()
    kind, envs, threads = options.workers.split(",")
    torch.set_num_threads(int(threads))
    vector = {"one-process": DummyVecEnv, "subprocesses": SubprocVecEnv}[kind]
    games = make_atari_env(f"{options.env}NoFrameskip-v4", int(envs), options.seed, vec_env_cls=vector)
    model = PPO(
        "CnnPolicy",
        VecFrameStack(games, 4),
        n_steps=128,
        batch_size=256,
        n_epochs=4 if options.recommended else 1,
        learning_rate=lambda left: 2.5e-4 * left,
        clip_range=lambda left: 0.1 * left,
        ent_coef=0.01,
        seed=options.seed,
        device="cpu",
    )
    model.learn(10_000_000, Reporter())
