"""`impala eval`."""

import json
import sys
from pathlib import Path

import pytest

from tests.builders import cue, toy
from tests.policy.checkpoints import saved, trained, untrained


def result_of(cli, *arguments):
    code, out, err = cli("eval", *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def test_the_same_seed_gives_the_same_result(cli):
    path = saved(untrained("CartPole-v1"))
    first, again, other = (result_of(cli, path, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.keys() == {"mean", "stderr", "scores", "lengths", "capped"}
    assert len(first["scores"]) == 10


def test_the_line_for_people_says_what_was_cut_short(cli):
    path = saved(untrained(toy("Endless")))
    _, out, _ = cli("eval", path, "--episodes", 2, "--max-steps", 7)
    assert out == "score 7 ± 0 over 2 episodes; 2 cut short at 7 steps\n"


def test_any_env_whose_spaces_agree_can_be_played(cli):
    path = saved(untrained(toy("Counter"), env_args={"pay": 2, "lengths": [4]}))
    harder = result_of(cli, path, "--episodes", 1, "--env-arg", "lengths=[9]")
    assert (harder["mean"], harder["lengths"]) == (2, [9])
    other = result_of(cli, path, "--episodes", 1, "--env", toy("Faulty"))
    assert (other["mean"], other["lengths"]) == (7, [10])
    code, _, err = cli("eval", path, "--env", "CartPole-v1")
    assert code == 2
    assert "(2,)" in err and "(4,)" in err


def test_another_env_may_be_of_another_kind_and_may_have_a_mask(cli):
    """An illegal move is an error in these envs."""
    path = saved(untrained(cue("Masked"), env_args={"by": "nothing"}))
    assert result_of(cli, path, "--env", cue("Masked"), "--env-arg", "by=info")["lengths"] == [4] * 10
    assert result_of(cli, path, "--env", cue("Party"))["lengths"] == [6] * 10


def test_every_task_is_played_unless_env_picks_one(cli):
    large = cue("Large")
    small = cue("Small")
    path = saved(untrained(f"{large},{small}"))
    both = result_of(cli, path)
    assert list(both["tasks"]) == [large, small]
    assert result_of(cli, path, "--env", small) == both["tasks"][small]
    assert "over 10 episodes of each task" in cli("eval", path)[1]


@pytest.mark.parametrize("part", ["observation", "reward"])
def test_nan_gets_the_error_that_training_gives(cli, part):
    env = "tests.policy.envs:Spoiled"
    message = f"the {part} of {env} is NaN, infinite or enormous"
    code, out, err = cli("eval", saved(untrained(env)), "--env-arg", f"part={part}")
    assert (code, out) == (1, "")
    assert message in err


def test_a_secret_must_be_given_again(cli):
    path = saved(untrained("tests.policy.envs:Locked", env_args={"api_key": "sesame"}))
    code, _, err = cli("eval", path)
    assert code == 2
    assert "--env-arg api_key=" in err
    assert result_of(cli, path, "--env-arg", "api_key=sesame")["mean"] == 3


def test_a_function_that_is_not_the_users_own_runs_only_with_trust_or_when_named(cli):
    path = saved(untrained(cue("three")))
    code, _, err = cli("eval", path)
    assert code == 2
    assert cue("three") in err and "--trust" in err
    assert result_of(cli, path, "--trust") == result_of(cli, path, "--env", cue("three"))


def test_a_torso_may_share_a_layer_but_not_change_after_a_checkpoint(cli, monkeypatch):
    trained("run", "CartPole-v1", model={"torso": toy("twice_torso")})
    assert cli("eval", "run", "--trust")[0] == 0
    monkeypatch.setattr("tests.toy_envs.WIDTH", 9)
    for arguments in (["eval", "run"], ["train", "--run", "run", "--frames", "9k"]):
        code, _, err = cli(*arguments, "--trust")
        assert code == 2
        assert "has changed since the checkpoint" in err


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["nowhere"], "neither a checkpoint"),
        (["notes.txt"], "not a whole checkpoint"),
        (["agent", "--episodes", "0"], "at least 1"),
        (["agent", "--env", "CartPole-v1,Acrobot-v1"], "one env"),
        (["agent", "--video", "v.gif"], ".mp4"),
        (["agent", "--video", "v.mp4"], "render_mode"),
    ],
)
def test_what_cannot_work_exits_2_and_names_what_would(cli, arguments, hint):
    saved(untrained(toy("Constant")), "agent")
    Path("notes.txt").write_text("These are no weights.")
    code, _, err = cli("eval", *arguments)
    assert code == 2
    assert hint in err


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("av", "video", ["eval", "run", "--video", "v.mp4"]),
        ("av", "video", ["train", "--env", "CartPole-v1", "--eval.video-every", "1m"]),
        ("onnxscript", "onnx", ["export", "run", "--onnx", "m.onnx"]),
        ("wandb", "wandb", ["train", "--env", "CartPole-v1", "--track", "wandb"]),
        ("gym_super_mario_bros", "mario", ["train", "--preset", "mario"]),
    ],
)
def test_a_missing_extra_gives_the_install_line_before_any_work(cli, tmp_path, monkeypatch, module, extra, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli(*arguments)
    assert code == 2
    assert "pip install" in err and f"[{extra}]" in err
    assert not list(tmp_path.iterdir())
