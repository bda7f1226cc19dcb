"""What must hold for every kind of env, in every way of training."""

import dataclasses
from collections import Counter, defaultdict

import pytest
import torch

from impala.checkpoints.format import agent_tensors
from impala.learner.data.buffer import stored
from impala.learner.learner import make_learner
from impala.nets.agent import build_agent
from impala.spec import MASK, TASK
from tests.matrix import scripted
from tests.matrix.kinds import KINDS, UNROLL
from tests.matrix.rows import identity_at, identity_input, meaning_of, plain, shown_by_an_env
from tests.matrix.runs import FLAGS

pytestmark = pytest.mark.xdist_group("matrix")  # One worker runs them all, so that they share their runs.

CPU = torch.device("cpu")

# These kinds differ from others only in their networks, and two learners have a fleet too.
LEFT_OUT = {("varied", "fleet"), ("own-modules", "fleet")}


@pytest.fixture(params=[(kind, path) for kind in KINDS for path in FLAGS if (kind, path) not in LEFT_OUT], ids="-".join)
def start(request, starts):
    return starts(*request.param)


def trained_steps(start):
    """Yield the identity of each step that the loss was given, with its minibatch and its place there."""
    for update in start.updates:
        for unroll, transitions in update.minibatches:
            for t, column in transitions.valid.nonzero().tolist():
                yield identity_at(start.kind, unroll, t, column), unroll, transitions, (t, column)


def by_player(identities):
    steps = defaultdict(list)
    for at in sorted(identities):
        steps[at.player].append(at)
    return steps


def test_every_step_that_was_played_is_trained_on_exactly_once(request, start):
    trained = [at for at, *_ in trained_steps(start)]
    played = by_player(start.played)
    _, path = request.node.callspec.params["start"]
    is_serial = "--serial" in FLAGS[path]
    for player, steps in by_player(trained).items():
        # Only a player's latest steps may be missing, because they were on their way when the run ended.
        assert steps == played[player][: len(steps)]
        assert not is_serial or len(played[player]) - len(steps) <= UNROLL

    everyone = {(task, seat) for task in range(len(start.kind.tasks)) for seat in range(start.kind.seats)}
    assert {(at.task, at.seat) for at in trained} == everyone
    earlier_frames = start.earlier.summary["frames"] if start.earlier else 0
    assert start.summary["frames"] - earlier_frames == len(trained)


def test_each_step_is_trained_on_as_it_was_played_and_under_its_own_task(start):
    kind = start.kind
    for at, unroll, transitions, (t, column) in trained_steps(start):
        after = identity_at(kind, unroll, t + 1, column)
        assert after == at._replace(t=at.t + 1)
        assert unroll.first[t, column] == (at.t == 0)
        assert unroll.reward[t + 1, column] == kind.reward_before(after)
        has_terminated = after.t == kind.length(at) and not scripted.is_truncated(at)
        assert (transitions.discount[t, column] == 0) == has_terminated

        action = transitions.action[t, column]
        assert plain(start.played[at]["action"]) == pytest.approx(meaning_of(action, start.checkpoint.spec, kind))
        if kind.is_masked:
            assert unroll.observation[MASK][t, column].tolist() == kind.mask(at).tolist()
            assert kind.mask(at)[action]
        if len(kind.tasks) > 1:
            assert unroll.observation[TASK][t, column] == at.task


def test_the_inputs_statistics_are_those_of_the_rows_that_envs_showed(start):
    kind = start.kind
    updates = start.updates + (start.earlier.updates if start.earlier else [])
    shown = [update.batch.observation[identity_input(kind)][shown_by_an_env(kind, update.batch)] for update in updates]
    rows = torch.cat(shown)[:, 1:]  # Without the serial numbers, which jump on a resume and so are clamped.

    index = list(start.checkpoint.spec.inputs).index(identity_input(kind))
    tensors = agent_tensors(start.checkpoint)
    assert tensors[f"inputs.{index}.count"] == len(rows)
    torch.testing.assert_close(tensors[f"inputs.{index}.mean"][1:], rows.mean(0), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tensors[f"inputs.{index}.variance"][1:], rows.var(0, correction=0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["same-step", "no-autoreset", "pettingzoo", "more-tasks-than-envs"])
def test_what_idle_rows_hold_changes_no_statistic_and_no_weight(starts, name):
    start = starts(name, "serial")
    config, spec, progress, state, _ = start.checkpoint
    unroll = min((update.batch for update in start.updates), key=lambda batch: batch.valid.sum())
    is_idle = ~shown_by_an_env(start.kind, unroll)
    assert is_idle.any()
    noise = torch.rand(unroll.observation["observation"].shape, generator=torch.Generator().manual_seed(0))
    scrambled = unroll.observation["observation"] + 9 * noise * is_idle[..., None]

    results = []
    for observation in (unroll.observation, unroll.observation | {"observation": scrambled}):
        learner = make_learner(config, spec, CPU, roles=state.roles)
        learner.restore(state)
        batch = stored(dataclasses.replace(unroll, observation=observation), spec, CPU)
        learner.update(batch, dataclasses.replace(progress, frames=0))
        results.append(learner.state().tensors)
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_the_learners_logits_are_the_actors_given_the_same_weights(start):
    """An actor may change weights at any step, so each row must agree with one of the versions before its update."""
    config, spec, *_ = start.checkpoint
    agent = build_agent(spec, config.model, CPU)
    for updates in start.learners:
        # An LSTM's state depends on all the versions that it has seen. Only the first batch has had a single one.
        for count, update in enumerate(updates[:1] if start.kind.is_recurrent else updates, 1):
            agrees = torch.zeros_like(update.batch.valid)
            for earlier in updates[:count]:
                agent.load_state_dict(earlier.weights)
                logits = agent(update.batch).logits
                agrees |= torch.isclose(logits, update.batch.logits, atol=1e-6, rtol=1e-4).all(-1)[:-1]
            assert not update.minibatches or agrees[update.batch.valid].all()

    first, *others = start.learners
    for other in others:
        torch.testing.assert_close(other[-1].weights, first[-1].weights)
    if start.earlier:
        torch.testing.assert_close(first[0].weights, agent_tensors(start.earlier.checkpoint), atol=0, rtol=0)


def test_each_episode_is_logged_once_with_its_scripted_score(start):
    kind = start.kind
    expected = Counter()
    for at, *_ in trained_steps(start):
        if at.t == kind.length(at) - 1:
            task = kind.tasks[at.task] if len(kind.tasks) > 1 else None
            agent = kind.agent(at.seat)
            expected[at.player, at.episode, task, agent, scripted.scripted_score(at.task, at.seat), at.t + 1] += 1

    logged = Counter()
    for line in start.episodes:
        info = line["info"]
        logged[info["player"], info["episode"], line.get("env"), line.get("agent"), line["score"], line["length"]] += 1
    assert logged == expected
    earlier_episodes = start.earlier.summary["episodes"] if start.earlier else 0
    assert start.summary["episodes"] - earlier_episodes == expected.total()


def test_the_runs_scores_are_the_scripted_ones(start):
    kind = start.kind
    # Seats score from 7 to 97. In one batch, some seat may end an episode more than another.
    assert start.summary["score"] == pytest.approx(kind.score, abs=4 if kind.seats > 1 else 0)
    if start.earlier:  # Only this path evaluates as it trains.
        assert start.summary["eval_score"] == pytest.approx(kind.score)
    if len(kind.tasks) > 1:
        scores = {name: task["score"] for name, task in start.summary["tasks"].items()}
        assert scores == {name: kind.task_score(task) for task, name in enumerate(kind.tasks)}
