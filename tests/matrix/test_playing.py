"""What must hold for every kind of env when its checkpoint is played: by `eval`, by `load_policy` and as ONNX.

The reference is what the actors computed with these very weights, in the first batch after the run was resumed.
"""

import itertools
import json
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch

import impala
from tests.matrix import scripted
from tests.matrix.kinds import KINDS
from tests.matrix.rows import identity_at, meaning_of, plain, valid_places

pytestmark = pytest.mark.xdist_group("matrix")  # One worker runs them all, so that they share their runs.

EPISODES = 8


@pytest.fixture(params=KINDS)
def resumed(request, starts):
    return starts(request.param, "resume")


def evaluate(cli, run, *flags):
    code, out, err = cli("eval", run, "--trust", "--json", "--episodes", EPISODES, *flags)
    assert code == 0, err
    return json.loads(out)


def actors_logits(resumed):
    """Map identities to the logits of the resumed weights. With an LSTM, only those that open an episode."""
    batch = resumed.updates[0].batch
    found = {identity_at(resumed.kind, batch, *place): batch.logits[tuple(place)] for place in valid_places(batch)}
    return {at: logits for at, logits in found.items() if at.t == 0 or not resumed.kind.is_recurrent}


def best_action(logits, resumed):
    if resumed.kind.is_nested:
        first, second, mean, _ = logits.split([scripted.OPTIONS, scripted.OPTIONS, 1, 1])
        return meaning_of([first.argmax(), second.argmax(), mean], resumed.checkpoint.spec, resumed.kind)
    return meaning_of(logits.argmax(), resumed.checkpoint.spec, resumed.kind)


def episodes_in(steps):
    """Group the identities in a journal by episode."""
    for _, episode in itertools.groupby(sorted(steps), key=lambda at: (at.player, at.episode)):
        yield list(episode)


def test_eval_gives_the_scripted_scores_and_other_episodes_for_another_seed(resumed, cli, journal):
    kind = resumed.kind
    result = evaluate(cli, resumed.run, "--seed", 1)
    assert result["mean"] == pytest.approx(kind.score)
    assert result["capped"] == 0
    for task, name in enumerate(kind.tasks):
        scores = result["tasks"][name]["scores"] if len(kind.tasks) > 1 else result["scores"]
        if kind.is_game:
            assert scores == pytest.approx([kind.task_score(task)] * EPISODES)
        else:
            each = EPISODES // kind.seats
            assert Counter(scores) == {scripted.scripted_score(task, seat): each for seat in range(kind.seats)}

    def draws():
        """What the envs have drawn from their own generators since the last call."""
        drawn = {step["luck"] for step in scripted.read_journal(journal).values()}
        (journal / "steps").unlink()
        return drawn

    first = draws()
    evaluate(cli, resumed.run, "--seed", 2)
    assert first.isdisjoint(draws())


def test_load_policy_acts_as_the_actors_did(resumed):
    kind = resumed.kind
    policy = impala.load_policy(resumed.earlier.run, trust=True)
    chosen = set()
    for at, logits in actors_logits(resumed).items():
        given = {"observation": kind.observation(at), "reward": kind.reward_before(at), "mask": kind.mask(at)}
        policy.reset()
        odds = logits[: scripted.OPTIONS].softmax(-1).numpy()
        np.testing.assert_allclose(policy.probabilities(**given)[: scripted.OPTIONS], odds, atol=1e-5)
        assert plain(policy.act(**given, greedy=True)) == pytest.approx(best_action(logits, resumed), abs=1e-5)
        chosen.add(odds.tobytes())
    assert len(chosen) > 4, "the policy depends on what it sees"


def reward_of_the_first_step(policy, env, kind):
    opening = env.reset(seed=0)
    if kind.takes_turns:
        observation, *_, info = env.last()
        env.step(policy.act(observation, mask=info["action_mask"]))
        return env.rewards["north"]
    observation, _ = opening
    if kind.is_game:
        actions = {agent: policy.act(observation[agent], mask=env.action_masks(agent)) for agent in env.agents}
        return env.step(actions)[1]["stays"]
    return np.ravel(env.step(policy.act(observation))[1])[0]


def test_load_policy_builds_the_env_of_training(resumed, journal):
    kind = resumed.kind
    for task, name in enumerate(kind.tasks):
        policy = impala.load_policy(resumed.run, env=name, trust=True)
        env = policy.make_env()
        first_reward = reward_of_the_first_step(policy, env, kind)
        at = max(at for at in scripted.read_journal(journal) if at.seat == 0)
        assert at.task == task
        assert first_reward == scripted.scripted_reward(at, kind.length(at))


class OnnxPolicy:
    def __init__(self, path, kind):
        self._session = onnxruntime.InferenceSession(path)
        self._kind = kind
        self._inputs = {item.name: item for item in self._session.get_inputs()}
        self._state = None

    def act(self, at):
        """Return the action and the logits. It remembers the steps of an episode, if it has memory."""
        observation = self._kind.observation(at)
        given = {"observation": observation}
        if self._kind.is_nested:
            t, more = observation["more"]
            given = {"who": observation["who"], "more.0": np.int64(t), "more.1.parity": np.float32(more["parity"])}
        if self._kind.is_varied:
            steps = np.zeros((64, 2), np.float32)
            steps[: at.t] = np.reshape([(1, step) for step in observation["steps"]], (-1, 2))
            mission = np.frombuffer(observation["mission"].encode().ljust(8, b"\0"), np.uint8)
            given = observation | {"cells": np.float32(observation["cells"]), "mission": mission, "steps": steps}
        if self._kind.is_masked:
            given["action_mask"] = np.float32(self._kind.mask(at))
        if self._kind.is_recurrent:
            given["reward"] = np.float32(self._kind.reward_before(at))
            given["state"] = self._state if at.t else np.zeros(self._inputs["state"].shape[1], np.float32)

        values = self._session.run(None, {name: np.asarray(value)[None] for name, value in given.items()})
        outputs = {item.name: value[0] for item, value in zip(self._session.get_outputs(), values, strict=True)}
        self._state = outputs.pop("next_state", None)
        logits = outputs.pop("logits")
        action = {name.removeprefix("action."): value for name, value in outputs.items()}
        return plain(action if self._kind.is_nested else outputs["action"]), torch.from_numpy(logits)


def test_onnx_acts_as_the_actors_did_and_as_eval_and_load_policy_do(resumed, cli, journal):
    kind = resumed.kind
    run = resumed.earlier.run
    code, _, err = cli("export", run, "--trust", "--onnx", "model.onnx")
    assert code == 0, err
    exported = OnnxPolicy("model.onnx", kind)
    for at, logits in actors_logits(resumed).items():
        action, own_logits = exported.act(at)
        torch.testing.assert_close(own_logits, logits, atol=1e-5, rtol=1e-4)
        assert action == pytest.approx(best_action(logits, resumed), abs=1e-5)

    evaluate(cli, run, "--greedy")
    steps = scripted.read_journal(journal)
    policy = impala.load_policy(run, trust=True)
    for episode in episodes_in(steps):
        policy.reset()
        for at in episode:
            evaluated = pytest.approx(plain(steps[at]["action"]), abs=1e-5)
            assert exported.act(at)[0] == evaluated
            assert (
                plain(policy.act(kind.observation(at), kind.reward_before(at), True, mask=kind.mask(at))) == evaluated
            )
