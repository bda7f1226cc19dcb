"""A user's own encoder and core. The matrix takes them through every way of training and playing."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from torch import nn

from examples.my_encoder import Beacons
from impala.errors import UsageError
from tests.builders import Rig
from tests.envs.builders import Spaces, named
from tests.nets.test_encoders import pretrained

ARRAYS = Dict(
    cells=Box(1, 9, (5, 4, 2), np.int16),
    chosen=Discrete(3, start=5),
    flags=MultiBinary((2, 2)),
    picks=MultiDiscrete([[2, 3]], start=[[-1, 4]]),
    speed=Box(-1, 1, (), np.float64),
    video=Box(0, 255, (2, 36, 40, 3), np.uint8),
    view=Box(0, 1, (3, 36, 37)),
)


class Spy(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.space = space
        self.features = nn.Parameter(torch.ones(1, 4))

    def forward(self, observation):
        self.seen = observation
        while not isinstance(observation, torch.Tensor):
            observation = next(iter(observation.values() if isinstance(observation, dict) else observation))
        return self.features.expand(len(observation), -1)


def spied_on(env, **settings):
    rig = Rig(env, model={"encoder": f"{__name__}:Spy"}, fleet={"unroll": 1}, **settings)
    unroll = rig.unroll().restacked(rig.spec)
    rig.agent(unroll)
    return rig, unroll, rig.agent.torsos.module


def test_an_encoder_gets_the_envs_space_and_its_observations_as_they_were():
    ARRAYS.seed(0)
    shown = ARRAYS.sample()
    _, _, spy = spied_on(named(lambda: Spaces(Tuple([ARRAYS]), shown=(shown,))))
    assert spy.space == Tuple([ARRAYS])
    (seen,) = spy.seen
    expected = {key: torch.as_tensor(value).expand(6, *np.shape(value)) for key, value in shown.items()}
    torch.testing.assert_close(seen, expected, atol=1e-7, rtol=0)
    assert all(value.is_contiguous() for value in seen.values())


def test_an_encoder_gets_an_atari_games_frames_oldest_first():
    _, unroll, spy = spied_on("Breakout", atari={"screen_size": 36})
    assert spy.space == Box(0, 255, (4, 36, 36), np.uint8)
    oldest, *_, newest = spy.seen[0]  # A game's first stack holds one frame.
    assert not oldest.any()
    assert newest.equal(unroll.observation["observation"][0, 0, ..., 0])


def test_an_encoder_gets_padded_text_and_sequences_and_no_part_that_is_left_out():
    space = Dict(say=Text(3), secret=Discrete(2), things=Sequence(Dict(at=Box(0, 1, (1,)), kind=Discrete(3, start=1))))
    shown = {"say": "go", "secret": 1, "things": ({"at": [0.5], "kind": 3},)}
    _, _, spy = spied_on(named(lambda: Spaces(space, shown=shown)), env_ignore="secret", env_max_length=2)
    assert list(spy.space) == list(spy.seen) == ["say", "things"]
    assert spy.seen["say"][0].tolist() == [*b"go", 0]
    items, mask = spy.seen["things"]
    torch.testing.assert_close(items["kind"][0], torch.tensor([3, 0]))
    assert items["at"][0].tolist() == [[0.5], [0]]
    assert mask[0].tolist() == [True, False]


def test_an_idle_row_reaches_an_encoder_as_something_within_the_space():
    rig, unroll, spy = spied_on(named(lambda: Spaces(Tuple([ARRAYS["cells"], Sequence(Discrete(2, start=7))]))))
    zeros = {name: torch.zeros_like(value) for name, value in unroll.observation.items()}
    rig.agent(dataclasses.replace(unroll, observation=zeros, real=torch.zeros_like(unroll.real)))
    cells, (items, mask) = spy.seen
    assert cells.min() == 1
    assert items[mask].tolist() == [7] * 6


def test_the_example_encoder_takes_an_observation_with_no_entities():
    space = Beacons.observation_space
    env = named(lambda: Spaces(space, shown={"me": [1.0], "others": ()}))
    rig = Rig(env, model={"encoder": "examples.my_encoder:Attention"}, fleet={"unroll": 1})
    assert rig.agent(rig.unroll()).logits.isfinite().all()


def test_the_description_of_an_input_says_what_an_encoder_gets():
    space = Dict(chosen=ARRAYS["chosen"], view=ARRAYS["view"], say=Text(3), things=Sequence(Discrete(2)))
    rig, _, _ = spied_on(named(lambda: Spaces(space)))
    given = {line.split(":")[0]: line.split(":Spy as ")[1] for line in rig.agent.describe_inputs()}
    assert given == {
        "chosen": "int64 [N]",
        "view": "float32 [N, 3, 36, 37]",
        "say": "uint8 [N, 3]",
        "things": "padded items and a mask",
    }


def partly_frozen(space):
    return nn.Sequential(pretrained(), nn.Dropout(0.5), nn.LazyLinear(8), nn.BatchNorm1d(8))


class Forgetful(nn.Module):
    """It has Dropout, and changes its state in place."""

    state_size = 3

    def __init__(self, features):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(features, 3), nn.Dropout(0.5))

    def forward(self, x, first, state):
        outputs = []
        for step, starts in zip(self.layer(x), first, strict=True):
            state[starts] = 0
            state += step
            outputs.append(state.tanh())
        return torch.stack(outputs), state


def test_what_is_frozen_stays_and_the_rest_is_trained_in_the_mode_in_which_it_acts():
    model = {"encoder": f"{__name__}:partly_frozen", "core": f"{__name__}:Forgetful"}
    rig = Rig("CartPole-v1", model=model, fleet={"unroll": 16})
    rig.learner.algorithm.train()
    rig.shake()
    trainable = {name: value for name, value in rig.agent.named_parameters() if value.requires_grad}
    before = {name: value.clone() for name, value in trainable.items()}
    rig.update(rig.unroll())
    assert [name for name, value in trainable.items() if value.equal(before[name])] == []
    torch.testing.assert_close(rig.agent.torsos.module[0].state_dict(), pretrained().state_dict(), atol=0, rtol=0)

    rig.send_weights()
    rig.unroll()  # Its first row was played with the weights before.
    unroll = rig.unroll()
    for _ in range(2):
        torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=1e-4, rtol=0)


class Viewing(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.convolution = nn.Conv2d(3, 2, 9, stride=9)

    def forward(self, image):
        return self.convolution(image).view(len(image), -1)


def test_an_encoder_may_flatten_its_convolutions_with_view():
    rig = Rig(named(lambda: Spaces(ARRAYS["view"])), model={"encoder": f"{__name__}:Viewing"}, fleet={"unroll": 2})
    assert rig.agent(rig.unroll()).logits.shape == (3, 3, 2)


def no_module(_):
    return torch.relu


def unflattened(_):
    return nn.Unflatten(1, (2, 2))


class Transposing(Forgetful):
    def forward(self, x, first, state):
        return x.transpose(0, 1), state


class Overstating(Forgetful):
    def forward(self, x, first, state):
        return x, state[:, :1]


class IgnoringFirst(Forgetful):
    def forward(self, x, first, state):
        return super().forward(x, torch.zeros_like(first), state)


class RestartingOnlyAtTheOutset(IgnoringFirst):
    """It is right for an actor, which takes one step at a time, and wrong for the learner."""

    def forward(self, x, first, state):
        return super().forward(x, first, state * ~first[0, :, None])


class RestartingEveryEnv(Forgetful):
    def forward(self, x, first, state):
        return super().forward(x, first.any(1, keepdim=True).expand_as(first), state)


class IgnoringState(Forgetful):
    def forward(self, x, first, state):
        return super().forward(x, first, torch.zeros_like(state))


class LookingAhead(Forgetful):
    def forward(self, x, first, state):
        return super().forward(x + x.mean(0), first, state)


@pytest.mark.parametrize(
    ("setting", "name", "why"),
    [
        ("encoder", "no_module", "should return a torch.nn.Module"),
        ("encoder", "unflattened", r"should be \[N, features\].* not \[3, 2, 2\]"),
        ("encoder", "Viewing", r"fails on observations of Box.*RuntimeError"),
        ("encoder", "Missing", "unknown model.encoder"),
        ("core", "unflattened", "state_size should be a positive int, not None"),
        ("core", "Transposing", r"should be \[T, B, H\]"),
        ("core", "Overstating", r"state_size is 3, and its state is \[3, 1\]"),
        ("core", "IgnoringFirst", "where `first` is true"),
        ("core", "RestartingOnlyAtTheOutset", "where `first` is true"),
        ("core", "RestartingEveryEnv", "where `first` is true"),
        ("core", "IgnoringState", "one step at a time"),
        ("core", "LookingAhead", "one step at a time"),
    ],
)
def test_a_module_that_breaks_the_contract_is_refused_with_the_cause(setting, name, why):
    with pytest.raises(UsageError, match=why):
        Rig("CartPole-v1", model={setting: f"{__name__}:{name}"})


@pytest.mark.parametrize(("setting", "name"), [("encoder", "partly_frozen"), ("core", "small_core")])
def test_a_stored_name_of_a_factory_runs_only_with_trust(cli, setting, name):
    flags = ["--serial", "--frames", 1, "--fleet.unroll", 4, "--env", "CartPole-v1", "--run", "run"]
    assert cli("train", *flags, f"--model.{setting}", f"{__name__}:{name}")[0] == 0
    code, _, err = cli("eval", "run", "--episodes", 1)
    assert code == 2
    assert f"model.{setting}: {__name__}:{name}(" in err
    assert cli("eval", "run", "--episodes", 1, "--trust")[0] == 0


def small_core(features):
    return Forgetful(features)
