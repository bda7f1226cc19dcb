"""The default network for grids, codes, texts and sequences."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Text
from torch import nn

from impala.config.schema import ModelConfig
from impala.envs.observations import ObservationReader
from impala.nets.agent import build_agent
from tests.builders import Rig
from tests.envs.builders import Spaces, named, spec_of

EVERYTHING = Dict(
    board=MultiDiscrete(np.full((3, 4), 3)),
    cells=Box(0, 255, (5, 5, 2), np.uint8),
    counts=Box(1, 5, (3,), np.int64),
    say=Text(6),
    things=Sequence(Dict(at=Box(-1, 1, (2,)), kind=Discrete(3, start=1))),
)


def read(space, values, torso="grid"):
    """Return what the torso is given for each of some observations, with the same weights at every call."""
    torch.manual_seed(0)
    spec = spec_of(lambda: Spaces(space))
    agent = build_agent(spec, ModelConfig(torso=torso, normalize_input=False, precision="fp32"), torch.device("cpu"))
    (part,) = ObservationReader(spec).parts.values()
    batch = np.stack([part.read(value) for value in values]).astype(part.input.dtype)
    return agent.torsos.reader0(torch.from_numpy(batch), torch.float32)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_grids_cells_keep_their_places(channels_first):
    image = np.random.default_rng(0).random((2, 4, 5), np.float32)
    shown = image if channels_first else image.transpose(1, 2, 0)
    assert read(Box(0, 1, shown.shape), [shown])[0].tolist() == image.tolist()


def test_a_code_has_one_embedding_wherever_it_is_and_neighbouring_codes_are_not_in_line():
    board = np.array([[1, 2, 3], [3, 1, 1], [1, 1, 99]])
    embedded = read(Box(1, 3, (3, 3), np.int64), [board])[0, 1:]
    one, two, three = embedded[:, 0].unbind(-1)
    assert three.equal(embedded[:, 1, 0])
    assert three.equal(embedded[:, 2, 2]), "a code out of bounds counts as the nearest"
    assert torch.dist(two, (one + three) / 2) > 1


def test_small_integers_are_both_amounts_and_one_hot():
    assert read(Box(1, 3, (2,), np.int64), [[3, 1]], "mlp").tolist() == [[3, 1, 0, 0, 1, 1, 0, 0]]


def test_texts_are_told_apart_by_their_words_and_by_their_order():
    texts = ["red then blue", "blue then red", "red then blue", "red then grey", ""]
    first, swapped, same, other, empty = read(Text(16), texts)
    assert first.equal(same)
    assert min(torch.dist(first, swapped), torch.dist(first, other)) > 0.3 * first.norm()
    assert not empty.any()


@pytest.mark.parametrize(
    ("space", "short", "long"), [(Text(9), "ab", "abcdefghi"), (Sequence(Discrete(3)), (2, 0), (1,) * 9)]
)
def test_padding_changes_nothing(space, short, long):
    torch.testing.assert_close(read(space, [short, long])[0], read(space, [short])[0])


def test_a_sequences_order_and_length_show():
    features = read(Sequence(Discrete(3)), [(0, 1), (1, 0), (0,), (0, 0), ()])
    assert torch.pdist(features).min() > 0.3


def test_the_items_statistics_leave_out_the_padding():
    rig = Rig(named(lambda: Spaces(Sequence(Box(0, 9, ())), shown=(4.0, 6.0))), fleet={"unroll": 4})
    rig.update(rig.unroll())
    assert rig.agent.inputs[0].mean.item() == pytest.approx(5)
    assert rig.agent.inputs[0].variance.item() == pytest.approx(1)


@pytest.mark.parametrize(
    "settings", [{}, {"algo": "nstep-q"}, {"curiosity": "icm"}, {"optim": {"name": "muon"}}], ids=str
)
def test_every_reader_is_trained_and_acts_as_it_learns(settings):
    rig = Rig(named(lambda: Spaces(EVERYTHING)), fleet={"unroll": 4}, **settings)
    before = {name: value.clone() for name, value in rig.agent.torsos.named_parameters()}
    rig.shake()
    rig.agent.value.linear.bias.data.fill_(1)
    rig.update(rig.unroll())
    assert [name for name, value in rig.agent.torsos.named_parameters() if value.equal(before[name])] == []
    assert not any("table" in name for name in rig.learner.step.roles.muon)

    rig.send_weights()
    unroll = rig.unroll()
    torch.testing.assert_close(rig.acting_agent.policy_logits(unroll)[0], rig.agent(unroll).logits)


def flat_torso(shape):
    assert shape == (50,)
    return nn.Linear(50, 4)


def test_a_users_torso_still_gets_a_grid_as_a_flat_vector():
    rig = Rig(named(lambda: Spaces(EVERYTHING["cells"])), model={"torso": f"{__name__}:flat_torso"})
    assert rig.agent.feature_size == 4


def test_a_grid_is_convolved_whatever_the_actions_and_beside_an_image():
    beside_an_image = Spaces(Dict(cells=EVERYTHING["cells"], eye=Box(0, 1, (36, 36))))
    for env in (Spaces(EVERYTHING["cells"], Box(-1, 1, (1,))), beside_an_image):
        line, *_ = Rig(named(lambda env=env: env)).agent.describe_inputs()
        assert line.endswith("grid 5×5×2, embedded and convolved, grid torso")
