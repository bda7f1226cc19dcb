"""Skipping what did not change must give what the plain layers give."""

from dataclasses import replace

import pytest
import torch

from impala.config.schema import ModelConfig
from impala.nets.agent import Agent
from impala.spec import Actions, EnvSpec, Input
from impala.system import machine
from impala.unroll import Unroll

STEPS, WIDTH = 6, 3


def twins(side=84, **model):
    """An agent that skips, and one with the same weights that does not."""
    screen = Input(kind="image", shape=(side, side, 4), dtype="uint8", stacked=True, span=255)
    spec = EnvSpec(inputs={"observation": screen}, actions=Actions(kind="Discrete", sizes=(5,)))
    torch.manual_seed(0)
    configs = (ModelConfig(**{"precision": "fp32", "skip_unchanged": skip} | model) for skip in (True, False))
    skipping, plain = (Agent(spec, config, torch.device("cpu")) for config in configs)
    plain.observe(film(spec))
    for parameter in plain.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    skipping.load_state_dict(plain.state_dict())
    return skipping, plain


def film(spec, noisy=()):
    """A still picture in which single values change, at the edges too. The `noisy` steps change all over."""
    shape = spec.inputs["observation"].shape
    images = torch.randint(256, (WIDTH, *shape), dtype=torch.uint8).repeat(STEPS + 1, 1, 1, 1, 1)
    last = shape[0] - 1
    for t, *where in [
        (1, 0, 0, 0, 0),
        (2, 1, last, last, 3),
        (2, 0, 17, 20, 1),
        (4, 2, 9, last - 3, 2),
        (6, 1, 30, 3, 0),
    ]:
        images[(slice(t, None), *where)] += 128
    for t in noisy:
        images[t].random_(256)
    return replace(Unroll.zeros(spec, STEPS, WIDTH, 0), observation={"observation": images})


def plain_calls(agent):
    calls = []
    agent.torsos[0].convolutions.register_forward_hook(lambda *_: calls.append(1))
    return calls


def rows(unroll):
    return [Unroll.from_tensors({k: v[t : t + 1] for k, v in unroll.tensors().items()}) for t in range(STEPS + 1)]


MODELS = [{}, {"torso": "nature"}, {"side": 44}, {"side": 42}, {"normalize_input": False}, {"separate_value": True}]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_the_learner_gets_the_same_outputs_and_gradients(model):
    agents = twins(**model)
    unroll, calls, results = film(agents[0].spec), plain_calls(agents[0]), []
    weights = torch.randn(STEPS + 1, WIDTH, 5)
    for agent in agents:
        logits, value, _ = agent(unroll)
        ((logits * weights).sum() + value.square().mean()).backward()
        results.append([logits, value, *(parameter.grad for parameter in agent.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert not calls


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_an_actor_gets_the_same_logits_at_every_step(model):
    skipping, plain = (agent.for_acting() for agent in twins(**model))
    calls = plain_calls(skipping)
    for row in rows(film(plain.spec)):  # Some steps change nothing at all.
        torch.testing.assert_close(skipping.policy_logits(row)[0], plain.policy_logits(row)[0], atol=1e-5, rtol=0)
    assert not calls


def test_an_actor_forgets_what_it_computed_with_older_weights():
    skipping, plain = (agent.for_acting() for agent in twins())
    row = rows(film(plain.spec))[0]
    skipping.policy_logits(row)
    plain.torsos[0].convolutions[0].bias.add_(1)
    skipping.load_state_dict(plain.state_dict())
    torch.testing.assert_close(skipping.policy_logits(row)[0], plain.policy_logits(row)[0], atol=1e-5, rtol=0)


def test_busy_screens_are_left_to_the_plain_layers():
    skipping, plain = (agent.for_acting() for agent in twins())
    unroll, calls = film(plain.spec, noisy=[2, 3]), plain_calls(skipping)
    for row in rows(unroll) + rows(unroll)[-1:] * 40:
        torch.testing.assert_close(skipping.policy_logits(row)[0], plain.policy_logits(row)[0], atol=1e-5, rtol=0)
    assert len(calls) == 32  # For a while after the first busy step, and no longer.
    torch.testing.assert_close(skipping(unroll).logits, plain(unroll).logits)
    assert len(calls) == 33


def test_skipping_works_beside_bfloat16(monkeypatch):
    monkeypatch.setattr(machine, "has_native_bf16", lambda: True)
    skipping, plain = twins(side=44, precision="auto")
    unroll = film(plain.spec)
    logits = skipping(unroll).logits
    logits.square().sum().backward()
    assert skipping.torsos[0].convolutions[0].weight.grad.any()
    torch.testing.assert_close(logits, plain(unroll).logits, atol=0.03, rtol=0)
    unroll, actor = film(plain.spec, noisy=[3]), skipping.for_acting()
    acted = torch.cat([actor.policy_logits(row)[0] for row in rows(unroll)])
    torch.testing.assert_close(acted, plain(unroll).logits, atol=0.03, rtol=0)
