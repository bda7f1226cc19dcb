"""Serial, seeded runs that must reach an answer known in advance."""

import pytest

import impala
from tests.builders import Rig, lines, toy


@pytest.mark.parametrize("form", ["float64", "float16", "int16", "bool", "discrete", "dict", "image", "float image"])
def test_an_unconventional_env_is_learned(tmp_path, form):
    config = impala.Config(env=toy("Match"), env_args={"form": form}, frames=60_000, stop_at_score=3.9)
    assert impala.train(config, run=tmp_path, serial=True)["status"] == "solved"


@pytest.mark.parametrize("pay", [0.001, 1000])
def test_rewards_of_any_size_are_learned_and_scored_raw(tmp_path, pay):
    config = impala.Config(env=toy("Match"), env_args={"pay": pay}, frames=60_000, stop_at_score=3.9 * pay)
    assert impala.train(config, run=tmp_path, serial=True)["score"] == pytest.approx(4 * pay, rel=0.03)


def test_cartpole_is_solved_with_no_setting(tmp_path):
    config = impala.Config(env="CartPole-v1", stop_at_score=475)
    summary = impala.train(config, run=tmp_path, serial=True)
    assert summary["status"] == "solved" and summary["frames"] < 400_000


# With both flags set the five steps are all there is, and one-step targets settle at V = 1 + 0.9 × 4/5 × V.
@pytest.mark.parametrize(("also_terminates", "value"), [(False, 1 / (1 - 0.9)), (True, 1 / (1 - 0.9 * 4 / 5))])
def test_a_time_limit_bootstraps_and_termination_wins_over_it(also_terminates, value):
    loss, fleet = {"discount": 0.9, "lam": 0}, {"unroll": 30}
    rig = Rig(
        toy("Constant"),
        env_args={"also_terminates": also_terminates},
        loss=loss,
        fleet=fleet,
        frames=300,
        optim={"passes": 1, "lr": 8e-3},
    )
    for update in range(300):
        list(rig.steps(unroll := rig.unroll(), frames=update))
        rig.send_weights()
    assert rig.agent(unroll).value.mean().item() == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "frames": 10_000},
        {"env": toy("Dice"), "env_args": {"own_stream": False}, "frames": 100},
        {
            "env": "ALE/Breakout-v5",
            "frames": 1500,
            "atari": {"max_game_frames": 300},
            "fleet": {"envs": 2, "batch": 2, "unroll": 32},
        },
    ],
)
def test_one_seed_gives_the_same_episodes_and_another_does_not(tmp_path, settings):
    def episodes(name, seed):
        impala.train(impala.Config(seed=seed, **settings), run=tmp_path / name, serial=True)
        return [line | {"seconds": 0} for line in lines(tmp_path / name / "episodes.jsonl")]

    first = episodes("a", seed=1)
    assert len(first) >= 4 and first == episodes("b", seed=1) != episodes("c", seed=2)
