"""Several learners, as threads on a real gloo group."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed

from impala.build.factories import for_one_rank, make_learner
from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group
from impala.distributed.lockstep import Follower, Leader
from impala.learner.data.buffer import Batch, stored
from impala.learner.step import GradientStep
from impala.wire.messages import Hello, Redirect
from tests.builders import Rig, cue

WHOLE = {"fleet": {"envs": 4, "batch": 4, "unroll": 16}, "optim": {"minibatch": 64, "passes": 2, "name": "rmsprop"}}
RUNS = {
    "popart": {"env": "CartPole-v1", "model": {"center_features": True}, "curiosity": "icm"},
    "tasks": {"env": f"{cue('Large')},{cue('Small')}", "model": {"core": "lstm"}},
    "q": {"env": "Acrobot-v1", "algo": "nstep-q"},
}


def train_together(rig, batches, shares, learners):
    """Return each rank's state and figures."""
    store = distributed.HashStore()
    trainers = [make_learner(for_one_rank(rig.config, learners), rig.spec, rig.device) for _ in shares]

    def rank(number):
        group = Group(store, number, len(shares), "127.0.0.1", rig.device, patience=30)
        (trainer := trainers[number]).join(group)
        group.has_data, group.learners = shares[number] is not None, learners
        for batch in batches:
            list(trainer.update(Batch(batch.store, np.array(shares[number] or [0, 0])), 0))
        return trainer.state(), trainer.metrics()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(rank, range(len(shares))))


@pytest.mark.parametrize("shares", [[[0, 1], [2, 3]], [None, [0, 1], [2, 3]]], ids=["two", "and one with no actors"])
@pytest.mark.parametrize("settings", RUNS.values(), ids=RUNS)
def test_two_ranks_with_half_a_batch_each_make_the_update_of_one_with_the_whole(settings, shares):
    rig = Rig(**settings, **WHOLE)
    before = {name: value.clone() for name, value in rig.trainer.state().items()}
    batches = [stored(rig.unroll(), rig.spec, rig.device) for _ in range(3)]
    for batch in batches:
        list(rig.trainer.update(batch, 0))
    (state, metrics), *others = train_together(rig, batches, shares, learners=2)

    for name, whole in rig.trainer.state().items():
        moved = (whole - before[name]).abs().max()
        assert (state[name] - whole).abs().max() <= 0.002 * moved + 1e-7, name
        assert all(torch.equal(state[name], other[name]) for other, _ in others), name
    assert metrics == pytest.approx(rig.trainer.metrics(), rel=0.01, abs=1e-4)


def test_hosts_go_to_the_rank_with_the_fewest_actors_and_stay_if_they_cannot_get_there():
    balancer = Balancer()
    balancer.doors = [Redirect(host="", port=1), Redirect(host="b", port=2)]

    def port(host, actors=1, now=0.0, **fields):
        with contextlib.suppress(AttributeError):
            return balancer.direct(Hello(host=host, name="a", actors=actors, **fields), own_actors=2, now=now).port

    assert [port("a", 4), port("b"), port("c"), port("d")] == [1, 2, 2, None]
    balancer.actors = [2, 0, 2]
    assert [port("a", now=9), port("old", now=9, protocol=1), port("e", now=9)] == [None, None, 1]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--learners", 3], "3 learners cannot share a --fleet.batch of 16"),
        (["--learners", 2, "--serial"], "cannot go with --learners"),
        (["--learners", 2, "--optim.cuda-graph"], "is for one learner"),
        (["--learners", 4], "4 learners need a GPU each, and this machine has 2"),
    ],
)
def test_what_cannot_be_shared_is_refused(cli, tmp_path, monkeypatch, flags, why):
    from impala.distributed.rendezvous import Meeting

    def on_two_gpus(meeting, session, check=Meeting.check):
        session.plan = session.plan._replace(device=torch.device("cuda"))
        check(meeting, session)

    monkeypatch.setattr(Meeting, "check", on_two_gpus)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    code, _, err = cli("train", "--env", "CartPole-v1", "--run", "run", *flags)
    assert code == 2 and why in err and not (tmp_path / "run").exists()


@contextlib.contextmanager
def led(rig):
    """Yield rank 0, which has the rig's trainer, and the trainer of a rank that follows it."""
    store = distributed.HashStore()
    batch, other = stored(rig.unroll(), rig.spec, rig.device), make_learner(rig.config, rig.spec, rig.device)
    feed = mock.Mock(store=batch.store, take=lambda wait: (batch, []), has_players=lambda: True, count_actors=lambda: 1)

    def group(rank):
        return Group(store, rank, 2, "127.0.0.1", rig.device, patience=30)

    with ThreadPoolExecutor() as threads:
        following = threads.submit(lambda: Follower(group(1), other, feed, 4).follow(lambda: False))
        leader = Leader(group(0), rig.trainer, feed, 4, None)
        leader.publish(0)
        yield leader, other
        leader.end(run_is_over=True)
    assert following.result()


def test_when_rank_0_goes_back_in_the_middle_of_an_update_so_do_the_others():
    rig = Rig("CartPole-v1", **WHOLE)
    saved = {name: value.clone() for name, value in rig.trainer.state().items()}
    with led(rig) as (leader, other):
        next(leader.update(leader.take()[0], 0, 0))  # This is where a report finds that training has diverged.
        rig.trainer.restore(saved)
        leader.publish(1)
    assert all(torch.equal(value, saved[name]) for name, value in other.state().items())


def test_every_rank_allows_for_the_lag_of_the_whole_batch():
    rig = Rig("CartPole-v1", fleet=WHOLE["fleet"], optim={"follow_lag": True})
    with mock.patch.object(GradientStep, "allow_for_lag") as allow, led(rig) as (leader, _):
        list(leader.update(leader.take()[0], 0, 3))
    assert allow.call_args_list == [mock.call(0.25)] * 2
