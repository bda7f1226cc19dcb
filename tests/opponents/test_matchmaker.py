"""Who an actor's games are against."""

from collections import Counter

import numpy as np
import pytest
import torch

from impala.errors import UsageError
from impala.learner.data.batcher import summarize
from impala.opponents.players import find_function
from impala.opponents.pool import Member, pack_weights
from tests.builders import Rig
from tests.games import game

FLEET = {"envs": 8, "batch": 8, "unroll": 64, "weights": "fp32"}


def always(rig, action):
    """Return the agent's state dict, changed so that it always takes one action."""
    tensors = {name: tensor.clone() for name, tensor in rig.agent.state_dict().items()}
    tensors["policy.linear.bias"][action] = 99
    return tensors


def send(rig, tensors, member=None):
    rig.parts.load_weights(rig.parts.weights_codec.encode(tensors) + (member.payload() if member else b""))


def results(rig):
    entries = summarize(rig.unroll(), range(rig.config.fleet.envs), rig.spec)
    return [episode.game for entry in entries for episode in entry.stats.episodes]


def test_games_are_shared_out_and_each_is_played_by_the_opponent_that_it_is_logged_under():
    rig = Rig(game("Higher"), opponent="pool", fleet=FLEET)
    send(rig, always(rig, 1), Member(number=7, weights=pack_weights(always(rig, 2))))
    games = results(rig) + results(rig)
    shares = {name: count / len(games) for name, count in Counter(game.opponent_name for game in games).items()}
    assert shares == pytest.approx({"pool": 0.5, "self": 0.4, "random": 0.1}, abs=0.06)
    assert {(game.opponent, game.outcome) for game in games if game.opponent_name == "pool"} == {(7, -1)}
    assert {game.outcome for game in games if game.opponent_name == "self"} == {0}


def test_a_game_keeps_its_opponent_to_the_end_and_an_actor_holds_few_of_them():
    rig = Rig(game("Ledger"), fleet=FLEET | {"envs": 32, "batch": 32})
    (games,) = rig.envs
    played = {}
    for number in range(24):
        send(rig, always(rig, 0), Member(number=number, weights=pack_weights(always(rig, 1 + number % 2))))
        games.step(np.zeros(games.width, int))
        played |= {id(env.history): env.history for env in games._envs}
        assert len(games.opponents_at_play()) <= 5  # With random play and the current policy.
    moves = [[action for agent, action in history if agent == seat] for history in played.values() for seat in "ab"]
    mixed = [own for own in moves if len(own) == 3 and set(own) == {1, 2}]
    assert [1, 1, 1] in moves and [2, 2, 2] in moves
    assert len(mixed) < 0.03 * len(moves)  # Only random play mixes them.


def test_a_recurrent_opponent_remembers_as_the_actor_does():
    rig = Rig(game("Ledger"), opponent="none", model={"core": "lstm", "precision": "fp32"}, fleet=FLEET)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # So that actions are certain, and depend only on the memory.
        for parameter in rig.agent.torsos.parameters():
            parameter.zero_()
        for parameter in rig.agent.core.parameters():
            parameter.normal_(generator=generator)
        rig.agent.policy.linear.weight.normal_(0, 1e6, generator=generator)
    rig.send_weights()
    (games,) = rig.envs
    histories = set()
    for _ in rig.actor.play():
        histories |= {tuple(env.history) for env in games._envs if len(getattr(env, "history", ())) == 6}
    (history,) = histories  # It is the same whichever seat the actor took.
    assert len({action for _, action in history}) > 1


@pytest.mark.parametrize(("action", "complaint"), [(2, "mask forbids"), (3, "not in Discrete"), (None, "not in")])
def test_a_functions_illegal_move_is_refused(monkeypatch, action, complaint):
    monkeypatch.setattr("tests.games.takes_three", lambda observation, *, mask, agent: action)
    rig = Rig(game("Nim"), opponent=game("takes_three"), fleet=FLEET)
    with pytest.raises(UsageError, match=complaint):
        rig.unroll()


@pytest.mark.parametrize(
    ("action", "complaint"), [([0, 2], "mask forbids"), ([2, 0], "not in Multi"), (0, "not in"), (None, "not in")]
)
def test_a_functions_illegal_move_of_several_choices_is_refused(monkeypatch, action, complaint):
    monkeypatch.setattr("tests.games.takes_three", lambda observation: action)
    rig = Rig(game("TwoChoices"), opponent=game("takes_three"), fleet=FLEET)
    with pytest.raises(UsageError, match=complaint):
        rig.unroll()


def test_a_functions_legal_move_of_several_choices_is_played(monkeypatch):
    monkeypatch.setattr("tests.games.takes_three", lambda observation: np.array([1, 1]))
    assert results(Rig(game("TwoChoices"), opponent=game("takes_three"), fleet=FLEET))


@pytest.mark.parametrize("name", ["math:pi", "os.path:relpath_", "operator:add"])
def test_what_is_no_function_of_an_observation_is_refused(name):
    with pytest.raises(UsageError, match="opponent"):
        find_function(name)
