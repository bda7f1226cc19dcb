"""An encoder of your own, which attends over entities:

impala train --env examples.my_encoder:Beacons --model.encoder examples.my_encoder:Attention
"""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

WIDTH = 32


class Attention(nn.Module):
    """The agent's own state asks a question of the entities around it, however many there are."""

    def __init__(self, space: spaces.Dict) -> None:
        super().__init__()
        self.query = nn.Linear(space["me"].shape[0], WIDTH)
        self.entity = nn.Sequential(nn.Linear(space["others"].feature_space.shape[0], WIDTH), nn.ReLU())
        # The added key of zeros is never masked. Without it, attention over no entities would give NaN.
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2, batch_first=True, add_zero_attn=True)
        self.output = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.Tanh())

    def forward(self, observation: dict) -> torch.Tensor:
        others, mask = observation["others"]  # [N, length, 2], and [N, length] for which of those are there
        query = self.query(observation["me"]).unsqueeze(1)
        entities = self.entity(others)
        answer, _ = self.attention(query, entities, entities, key_padding_mask=~mask)
        return self.output(torch.cat([query, answer], -1).squeeze(1))


class Beacons(gymnasium.Env[dict, int]):
    """Two to five beacons each have a side and a colour, as ±1. Go to the side of the only one in your own colour."""

    observation_space = spaces.Dict(me=spaces.Box(-1, 1, (1,)), others=spaces.Sequence(spaces.Box(-1, 1, (2,))))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        return self.deal(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        reward = float(action == self.right_action)
        return self.deal(), reward, True, False, {}

    def deal(self) -> dict:
        random = self.np_random
        colour = random.choice([-1, 1])
        beacons = np.full((random.integers(2, 6), 2), -colour, np.float32)
        beacons[:, 0] = random.choice([-1, 1], len(beacons))
        mine = random.integers(len(beacons))
        beacons[mine, 1] = colour
        self.right_action = int(beacons[mine, 0] > 0)
        return {"me": np.array([colour], np.float32), "others": tuple(beacons)}
