import pytest
import torch

from impala.build.resolve import resolve
from impala.optim.action_preconditioner import Joystick, mixing
from impala.optim.optimizers import Adam
from tests.builders import Rig

NAMES = ("NOOP", "FIRE", "UP", "DOWN", "UPFIRE", "DOWNFIRE")


def test_an_action_counts_for_those_like_it_and_against_its_opposite():
    up = dict(zip(NAMES, mixing(NAMES)[NAMES.index("UP")].tolist(), strict=True))
    assert up["UP"] > up["UPFIRE"] > up["NOOP"] > 0 > up["DOWN"] > up["DOWNFIRE"]


def test_the_steps_are_those_of_a_head_whose_logits_are_mixed():
    generator, mix, lr = torch.Generator().manual_seed(0), mixing(NAMES), torch.tensor(0.01)
    plain, inner = (torch.zeros(len(NAMES), 3, requires_grad=True) for _ in range(2))
    joystick = Joystick(NAMES, {"head": plain}, torch.device("cpu"))
    ours, reference = Adam(joystick.stand_ins, 1e-8), torch.optim.Adam([inner], 0.01)
    for goal in torch.randn(5, len(NAMES), 3, generator=generator):
        plain.grad = inner.grad = None
        ((plain - goal).square() + (mix @ inner - goal).square()).sum().backward()
        reference.step()
        with torch.no_grad():
            joystick.lend_gradients()
            ours.step(lr)
            joystick.collect_steps()
    torch.testing.assert_close(plain, mix @ inner)


def test_it_changes_a_step_of_the_policys_head_and_of_nothing_else():
    rigs = [Rig("Boxing", optim={"joystick": on}, fleet={"unroll": 8}) for on in (True, False)]
    unroll = rigs[0].unroll()
    for rig in rigs:
        next(rig.steps(unroll))
    shared, plain = (rig.agent.state_dict() for rig in rigs)
    assert {name for name in plain if not plain[name].equal(shared[name])} == {
        "policy.linear.weight",
        "policy.linear.bias",
    }
    assert rigs[0].trainer.state().keys() == rigs[1].trainer.state().keys()


def test_gradients_keep_their_size_at_any_lag():
    head = torch.zeros(len(NAMES), 10_000)
    head.grad = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    joystick = Joystick(NAMES, {"head": head}, torch.device("cpu"))
    size = (mixing(NAMES) @ head.grad).std().item()
    for staleness in (0, 0.5, 1):
        joystick.allow_for_lag(staleness)
        joystick.lend_gradients()
        assert joystick.stand_ins["head"].grad.std() == pytest.approx(size, rel=0.1)


def test_a_stale_batch_gets_plain_steps():
    rigs = [
        Rig("Boxing", optim={"joystick": on, "eps": 1e-12, "passes": 1}, fleet={"unroll": 8}) for on in (True, False)
    ]
    unroll = rigs[0].unroll()
    for rig in rigs:
        list(rig.steps(unroll, lag=6))
    torch.testing.assert_close(*(rig.agent.state_dict() for rig in rigs))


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
    assert (len(names), names[-1:]) == (count, last)
