import pytest
import torch

from impala.build.resolve import resolve
from impala.optim.action_preconditioner import ActionPreconditioner, mixing_matrix
from impala.optim.adam import Adam
from tests.builders import Rig

NAMES = ("NOOP", "FIRE", "UP", "DOWN", "UPFIRE", "DOWNFIRE")
CPU = torch.device("cpu")


def states_with_and_without(lag, **optim):
    """Take one gradient step on Boxing with the preconditioner and one without, and return both learners' tensors."""
    fleet = {"unroll": 8, "envs": 1, "batch": 1}
    rigs = [Rig("Boxing", optim={"joystick": on, **optim}, fleet=fleet) for on in (True, False)]
    unroll = rigs[0].unroll()
    for rig in rigs:
        rig.first_step(unroll, lag=lag)
    assert rigs[0].learner.state().tensors.keys() == rigs[1].learner.state().tensors.keys()
    return [rig.agent.state_dict() for rig in rigs]


def test_an_action_counts_for_those_like_it_and_against_its_opposite():
    up = dict(zip(NAMES, mixing_matrix(NAMES)[NAMES.index("UP")].tolist(), strict=True))
    assert up["UP"] > up["UPFIRE"] > up["NOOP"] > 0 > up["DOWN"] > up["DOWNFIRE"]


def test_the_steps_are_those_of_a_head_whose_logits_are_mixed():
    mix = mixing_matrix(NAMES)
    head = torch.zeros(len(NAMES), 3, requires_grad=True)
    unmixed = torch.zeros(len(NAMES), 3, requires_grad=True)
    preconditioner = ActionPreconditioner(NAMES, {"head": head}, CPU)
    ours = Adam(preconditioner.proxies, eps=1e-8)
    reference = torch.optim.Adam([unmixed], lr=0.01)
    for goal in torch.randn(5, len(NAMES), 3, generator=torch.Generator().manual_seed(0)):
        head.grad = None
        reference.zero_grad()
        ((head - goal).square() + (mix @ unmixed - goal).square()).sum().backward()
        reference.step()
        with torch.no_grad():
            preconditioner.before_step()
            ours.step(torch.tensor(0.01))
            preconditioner.after_step()
    torch.testing.assert_close(head, mix @ unmixed)


def test_it_changes_the_step_of_the_policy_head_and_of_nothing_else():
    mixed, plain = states_with_and_without(lag=0)
    changed = {name for name in plain if not plain[name].equal(mixed[name])}
    assert changed == {"policy.linear.weight", "policy.linear.bias"}


def test_a_stale_batch_gets_plain_steps():
    torch.testing.assert_close(*states_with_and_without(lag=6, eps=1e-12))


def test_gradients_keep_their_size_at_any_lag():
    head = torch.zeros(len(NAMES), 10_000)
    head.grad = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    preconditioner = ActionPreconditioner(NAMES, {"head": head}, CPU)
    size = (mixing_matrix(NAMES) @ head.grad).std().item()
    for staleness in (0, 0.5, 1):
        preconditioner.allow_for_lag(staleness)
        preconditioner.before_step()
        assert preconditioner.proxies["head"].grad.std() == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize(
    ("asked", "count", "last"),
    [
        ({"env": "Breakout"}, 4, ("LEFT",)),
        ({"env": "Breakout,Skiing"}, 18, ("DOWNLEFTFIRE",)),
        ({"env": "Pong,Qbert", "atari": {"full_action_space": False}}, 0, ()),  # Six actions each, but not the same.
        ({"env": "CartPole-v1"}, 0, ()),
    ],
)
def test_the_names_are_those_of_the_agents_actions(asked, count, last):
    names = resolve(asked).spec.joystick
    assert len(names) == count
    assert names[-1:] == last
