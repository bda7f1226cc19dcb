"""Skipping what did not change must give what the plain layers give."""

from dataclasses import replace

import pytest
import torch

from impala import native
from impala.config.schema import ModelConfig
from impala.nets.agent import build_agent
from impala.spec import TASK, Actions, EnvSpec, Input
from impala.system import machine
from impala.unroll import Unroll
from tests.end_to_end.harness import need

STEPS = 6
WIDTH = 3
MODELS = [{}, {"torso": "nature"}, {"side": 44}, {"side": 42}, {"normalize_input": False}, {"separate_value": True}]
MODELS.append({"per_task": True, "tasks": 2})


@pytest.fixture(autouse=True)
def built():
    need(native.IS_BUILT, "the C extension")


def twins(side=84, precision="fp32", tasks=1, **model):
    """Return an agent that skips, and one with the same weights that does not."""
    screen = Input(kind="image", shape=(side, side, 4), dtype="uint8", stacked=True, span=255)
    spec = EnvSpec(inputs={"observation": screen}, actions=Actions(kind="Discrete", sizes=(5,)), tasks=tasks)
    torch.manual_seed(0)
    skipping = build_agent(spec, ModelConfig(precision=precision, skip_unchanged=True, **model), torch.device("cpu"))
    plain = build_agent(spec, ModelConfig(precision=precision, skip_unchanged=False, **model), torch.device("cpu"))
    plain.inputs.update(film(spec))
    for parameter in plain.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    skipping.load_state_dict(plain.state_dict())
    return skipping, plain


def acting_twins(**model):
    return [agent.for_acting() for agent in twins(**model)]


def film(spec, noisy=()):
    """Return a still picture in which single values change, at the edges too. The `noisy` steps change all over."""
    shape = spec.inputs["observation"].shape
    images = torch.randint(256, (WIDTH, *shape), dtype=torch.uint8).repeat(STEPS + 1, 1, 1, 1, 1)
    last = shape[0] - 1
    changes = [(1, 0, 0, 0, 0), (2, 1, last, last, 3), (2, 0, 17, 20, 1), (4, 2, 9, last - 3, 2), (6, 1, 30, 3, 0)]
    for step, env, row, column, frame in changes:
        images[step:, env, row, column, frame] += 128
    for step in noisy:
        images[step].random_(256)
    task = torch.tensor([1, 1, 0]).repeat(STEPS + 1, 1) % spec.tasks
    return replace(Unroll.zeros(spec, STEPS, WIDTH, 0), observation={"observation": images, TASK: task})


def rows(unroll):
    found = []
    for step in range(STEPS + 1):
        found.append(Unroll.from_tensors({name: value[step : step + 1] for name, value in unroll.tensors().items()}))
    return found


def convolutions(agent):
    return agent.torsos.get_submodule("0.convolutions")


def plain_calls(agent):
    """Return a list that grows by one whenever the plain layers run."""
    calls = []
    convolutions(agent).register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_same_logits(skipping, plain, row):
    torch.testing.assert_close(skipping.policy_logits(row)[0], plain.policy_logits(row)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_the_learner_gets_the_same_outputs_and_gradients(model):
    skipping, plain = twins(**model)
    unroll = film(plain.spec)
    calls = plain_calls(skipping)
    weights = torch.randn(STEPS + 1, WIDTH, 5)

    def outputs_and_gradients(agent):
        logits, value, _ = agent(unroll)
        ((logits * weights).sum() + value.square().mean()).backward()
        return [logits, value, *(parameter.grad for parameter in agent.parameters())]

    torch.testing.assert_close(outputs_and_gradients(skipping), outputs_and_gradients(plain), atol=1e-4, rtol=1e-3)
    assert not calls


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_an_actor_gets_the_same_logits_at_every_step(model):
    skipping, plain = acting_twins(**model)
    calls = plain_calls(skipping)
    for row in rows(film(plain.spec)):  # Some steps change nothing at all.
        assert_same_logits(skipping, plain, row)
    assert not calls


def test_an_actor_forgets_what_it_computed_with_older_weights():
    skipping, plain = acting_twins()
    row = rows(film(plain.spec))[0]
    skipping.policy_logits(row)
    convolutions(plain)[0].bias.add_(1)
    skipping.load_state_dict(plain.state_dict())
    assert_same_logits(skipping, plain, row)


def test_an_actor_forgets_what_it_computed_for_other_tasks():
    skipping, plain = acting_twins(per_task=True, tasks=2)
    row = rows(film(plain.spec))[0]
    skipping.policy_logits(row)
    row.observation[TASK] = 1 - row.observation[TASK]
    assert_same_logits(skipping, plain, row)


def test_an_actor_starts_afresh_now_and_then_so_that_rounding_errors_do_not_pile_up():
    skipping, _ = acting_twins(side=36)
    busy = rows(film(skipping.spec, noisy=range(STEPS)))
    logits = [skipping.policy_logits(busy[step % 4])[0] for step in range(513)]
    assert not logits[508].equal(logits[0])
    assert logits[512].equal(logits[0])


def test_without_the_extension_the_plain_layers_do_the_work(monkeypatch):
    monkeypatch.setattr(native, "IS_BUILT", False)
    skipping, plain = acting_twins()
    calls = plain_calls(skipping)
    assert_same_logits(skipping, plain, rows(film(plain.spec))[0])
    assert calls


def test_skipping_works_beside_bfloat16(monkeypatch):
    monkeypatch.setattr(machine, "has_native_bf16", lambda: True)
    skipping, plain = twins(side=44, precision="auto")
    unroll = film(plain.spec)
    logits = skipping(unroll).logits
    logits.square().sum().backward()
    assert convolutions(skipping)[0].weight.grad.any()
    torch.testing.assert_close(logits, plain(unroll).logits, atol=0.03, rtol=0)

    unroll = film(plain.spec, noisy=[3])
    actor = skipping.for_acting()
    acted = torch.cat([actor.policy_logits(row)[0] for row in rows(unroll)])
    torch.testing.assert_close(acted, plain(unroll).logits, atol=0.03, rtol=0)
