"""Serial, seeded runs that must reach an answer known in advance."""

import pytest

from tests.builders import Rig, lines, toy
from tests.learning.training import greedy_score, train


@pytest.mark.parametrize("form", ["float64", "float16", "int16", "bool", "discrete", "dict", "image", "float image"])
def test_an_unconventional_env_is_learned(tmp_path, form):
    assert greedy_score(tmp_path, toy("Match"), 4000, episodes=20, env_args={"form": form}) == 4


@pytest.mark.parametrize("pay", [0.001, 1000])
def test_rewards_of_any_size_are_learned_and_scored_raw(tmp_path, pay):
    summary = train(tmp_path, toy("Match"), env_args={"pay": pay}, frames=60_000, stop_at_score=3.9 * pay)
    assert summary["score"] == pytest.approx(4 * pay, rel=0.03)


def test_cartpole_is_solved_with_no_setting(tmp_path):
    summary = train(tmp_path, "CartPole-v1", stop_at_score=475)
    assert summary["status"] == "solved"
    assert summary["frames"] < 400_000


# With both flags set the five steps are all there is, and one-step targets settle at V = 1 + 0.9 × 4/5 × V.
@pytest.mark.parametrize(("also_terminates", "value"), [(False, 1 / (1 - 0.9)), (True, 1 / (1 - 0.9 * 4 / 5))])
def test_a_time_limit_bootstraps_and_termination_wins_over_it(also_terminates, value):
    rig = Rig(
        toy("Constant"),
        env_args={"also_terminates": also_terminates},
        frames=300,
        loss={"discount": 0.9, "lam": 0},
        fleet={"unroll": 30},
        optim={"passes": 1, "lr": 8e-3},
    )
    unroll = rig.unroll()  # The actions make no difference, so one unroll shows all that there is.
    for update in range(300):
        rig.update(unroll, frames=update)
    assert rig.agent(unroll).value.mean().item() == pytest.approx(value, rel=0.03)


SMALL_BREAKOUT = {"frames": 1500, "atari": {"max_game_frames": 300}, "fleet": {"envs": 2, "batch": 2, "unroll": 32}}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"frames": 4000}),
        (toy("Dice"), {"env_args": {"own_stream": False}, "frames": 100}),
        ("ALE/Breakout-v5", SMALL_BREAKOUT),
    ],
)
def test_one_seed_gives_the_same_episodes_and_another_does_not(tmp_path, env, settings):
    def episodes(name, seed):
        train(tmp_path / name, env, seed=seed, **settings)
        return [line | {"seconds": 0} for line in lines(tmp_path / name / "episodes.jsonl")]

    first = episodes("first", seed=1)
    assert len(first) >= 4
    assert first == episodes("again", seed=1)
    assert first != episodes("other", seed=2)
