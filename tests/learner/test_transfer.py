"""What `--init-from` takes over, and what it leaves new."""

import pytest
import torch

from impala.errors import UsageError
from impala.learner.transfer import initialize
from tests.builders import Rig, cue, toy


def trained(env, **settings):
    rig = Rig(env, **settings)
    for frames in (0, 10_000, 20_000):
        rig.update(rig.unroll(), frames)
    return rig


def started_from(source, env, **settings):
    rig = Rig(env, seed=5, **settings)
    initialize(rig.learner, source.learner.state(), source.config, source.spec, rig.config, rig.spec)
    return rig


def is_same(first, second):
    others = second.state_dict()
    return all(value.equal(others[name]) for name, value in first.state_dict().items())


def test_the_values_statistics_carry_over_whole_so_that_the_scale_does_not_jump():
    whole_batch = {"minibatch": 1024}  # So that both take their step on the same rows.
    source = trained("Acrobot-v1", optim=whole_batch)
    rig = started_from(source, "Acrobot-v1", optim=whole_batch)
    assert is_same(rig.agent, source.agent)
    assert rig.agent.value.mean < -10

    unroll = source.unroll()
    source.first_step(unroll)
    rig.first_step(unroll)
    torch.testing.assert_close(rig.agent.value.scale, source.agent.value.scale, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("before", "after"), [("nstep-q", "sarsa"), ("nstep-q", "ppo"), ("ppo", "sarsa")])
def test_the_algorithm_may_differ_and_a_q_agent_explores_anew(before, after):
    source = trained("CartPole-v1", algo=before)
    rig = started_from(source, "CartPole-v1", algo=after)
    assert is_same(rig.agent.policy.linear, source.agent.policy.linear)
    assert all(buffer == 0 for buffer in rig.agent.policy.buffers())


def test_with_other_actions_the_heads_and_the_core_are_new(caplog):
    model = {"core": "lstm"}
    source = trained(toy("Target"), model=model | {"width": 16})
    rig = started_from(source, toy("Target"), env_args={"kind": "multi"}, model=model | {"width": 16})
    assert is_same(rig.agent.torsos, source.agent.torsos)
    assert rig.agent.value.count == 0
    assert "the heads and the core are new" in caplog.text


def test_with_other_tasks_only_the_value_head_is_new():
    source = trained(f"{cue('Large')},{cue('Small')}")
    rig = started_from(source, cue("Small"))
    assert is_same(rig.agent.policy, source.agent.policy)
    assert rig.agent.value.count == 0


def test_a_network_with_no_joining_layer_needs_the_flag_only_if_it_has_several_inputs():
    source = Rig("CartPole-v1", model={"join_inputs": False})
    assert is_same(started_from(source, "CartPole-v1").agent, source.agent)

    source = Rig(toy("Sights"), env_args={"form": "both"}, model={"join_inputs": False})
    with pytest.raises(UsageError, match=r"add --model\.join-inputs False"):
        started_from(source, toy("Sights"), env_args={"form": "both"})


def test_other_observations_are_refused():
    with pytest.raises(UsageError, match="as in CartPole-v1; this env has"):
        started_from(Rig("CartPole-v1"), "Acrobot-v1")
