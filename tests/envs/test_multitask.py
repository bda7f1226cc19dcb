"""One agent on several envs."""

import csv
import json
from collections import Counter

import gymnasium
import pytest
import torch

from impala.config.schema import AtariConfig
from impala.envs.atari.emulator import Emulator
from impala.envs.atari.ids import games
from impala.envs.factory import identify
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.spec import TASK
from tests.builders import Rig, charts, cue, lines
from tests.envs.builders import spec_of

for number in range(7):
    gymnasium.register(f"cues/Cue{number}-v0", cue("Cue"))


def test_a_slow_task_gets_as_many_frames_and_each_has_its_own_records(cli, tmp_path):
    names = [cue("Half"), cue("Slow")]
    flags = "--serial", "--run", "run", "--fleet.unroll", 10
    assert cli("train", *flags, "--env", " , ".join(names), "--frames", 500)[0] == 0
    assert cli("train", *flags, "--frames", 700)[0] == 0
    episodes = Counter(episode["env"] for episode in lines(tmp_path / "run/episodes.jsonl"))
    assert episodes == dict.fromkeys(names, 96)
    assert {f"learner/task/score/{name}" for name in names} <= charts(tmp_path / "run").keys()
    tasks = json.loads(cli("status", "run", "--json")[1])["tasks"]
    assert [tasks[name]["frames"] for name in names] == [384, 384]
    assert cli("plot", "run", "--csv", "curves.csv")[0] == 0
    assert {row["label"] for row in csv.DictReader((tmp_path / "curves.csv").open())} == {f"{n} impala" for n in names}


def test_tasks_that_do_not_fit_in_one_unroll_take_turns():
    rig = Rig(",".join(f"cues/Cue{number}" for number in range(7)), fleet={"unroll": 10})
    frames = torch.zeros(7)
    for _ in range(6):
        unroll = rig.unroll()
        frames.index_add_(0, unroll.observation[TASK][0], unroll.valid.sum(0).float())
    assert frames.tolist() == [16] * 7


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ("CartPole-v1,Pendulum-v1", "both CartPole-v1 and Pendulum-v1, .* action: Discrete.2. versus Box"),
        (f"{cue('Cue')},tests.toy_envs:Match", "both .*Cue and .*Match, which differ in observation"),
        ("CartPole-v1,cartpole", "names CartPole-v1 twice"),
        ("Pong,ALE/Boxing-v5", "Pong and ALE/Boxing-v5 differ in frame skip or sticky actions"),
        (f"{cue('Masked')},{cue('Party')}", "Party cannot be one of several tasks"),
        (",", "from 1 to 256"),
    ],
)
def test_tasks_that_cannot_be_joined_are_refused_by_name(env, why):
    with pytest.raises(UsageError, match=why):
        spec_of(**identify(env)[1])


def test_atari57_names_57_games():
    names = task_names("Atari57")
    assert len(names) == 57
    assert {name.removeprefix("ALE/").removesuffix("-v5") for name in names} <= games().keys()


def test_atari_games_share_the_eighteen_actions_and_have_human_scores(cli):
    tiny = "--frames", 1, "--fleet.unroll", 40, "--fleet.envs", 2, "--fleet.batch", 2, "--atari.max-game-frames", 140
    assert cli("train", "--serial", "--run", "run", "--env", "pong,skiing", *tiny)[0] == 0
    assert "human-normalised: median" in cli("status", "run")[1]
    result = json.loads(cli("eval", "run", "--episodes", 1, "--json")[1])
    assert result["tasks"]["pong"]["human"] == pytest.approx(100 * 20.7 / 35.3)  # For a score of 0.
    assert result["mean"] == result["human_capped_mean"] == pytest.approx((100 * 20.7 / 35.3 + 100) / 2)


def test_a_game_with_no_button_ignores_a_press():
    skiing = Emulator("skiing", AtariConfig(full_action_space=True), seed=0, all_eighteen=True)

    def after_holding(name):
        skiing.seed(0)
        skiing.start()
        for _ in range(20):
            skiing.step(skiing.action_names.index(name))
        return skiing.ram().tolist()

    assert after_holding("LEFTFIRE") == after_holding("LEFT") != after_holding("FIRE")
