"""The contract for envs, as a user of the commands meets it."""

import json

import pytest

from tests.builders import cue, toy
from tests.envs.builders import named
from tests.envs.test_masks import LateInfo
from tests.envs.test_vector import Scripted

TINY = ("train", "--serial", "--frames", 1, "--fleet.unroll", 8, "--fleet.envs", 2, "--fleet.batch", 2)


def test_the_flag_that_a_refusal_names_leaves_a_part_out_for_good(cli):
    flags = (*TINY, "--env", toy("Match"), "--env-arg", "form=graph", "--run", "run")
    code, _, err = cli(*flags)
    assert code == 2
    assert "--env-ignore map" in err
    assert cli(*flags, "--env-ignore", "map")[0] == 0
    assert cli("train", "--serial", "--run", "run", "--frames", 40)[0] == 0
    assert len(json.loads(cli("eval", "run", "--json")[1])["scores"]) == 10


@pytest.mark.parametrize(
    ("env", "cause"),
    [(named(LateInfo), "gives an action mask"), (named(lambda: Scripted(True, "final_obs")), "no autoreset mode")],
)
def test_an_env_that_would_be_misread_is_refused_even_in_mid_play(cli, env, cause):
    code, _, err = cli(*TINY, "--env", env, "--run", "run")
    assert code == 2
    assert cause in err


def test_other_bounds_are_refused_on_resume_and_in_eval(cli):
    assert cli(*TINY, "--env", cue("Open"), "--run", "run")[0] == 0
    for command in (("eval", "run"), ("train", "--serial", "--run", "run", "--frames", 40)):
        code, _, err = cli(*command, "--env-arg", "low=20")
        assert code == 2
        assert "Box(10.0, inf" in err
        assert "Box(20.0, inf" in err


def test_a_wrapped_atari_game_can_start_from_the_built_in_one(cli):
    assert cli(*TINY, "--env", "Breakout", "--run", "plain")[0] == 0
    assert cli(*TINY, "--env", cue("wrapped_breakout"), "--init-from", "plain", "--run", "wrapped")[0] == 0
