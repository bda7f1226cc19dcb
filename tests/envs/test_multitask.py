"""One agent on several envs."""

import csv
import json
from collections import Counter

import gymnasium
import pytest
import torch

import impala
from impala.build.resolve import resolve
from impala.envs.atari.ids import games
from impala.envs.factory import make_env
from impala.envs.multitask import Tasks, task_names
from impala.errors import UsageError
from impala.metrics.task_scores import Rounds
from impala.nets.popart import TaskValues
from impala.spec import TASK, Reading
from impala.stats import ActorBatchStats, EnvStats, Progress
from tests.builders import Rig, charts, cue, lines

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
    for unroll in (rig.unroll() for _ in range(6)):
        frames.index_add_(0, unroll.observation[TASK][0], unroll.valid.sum(0).float())
    assert frames.tolist() == [16] * 7


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ("CartPole-v1,Pendulum-v1", "both CartPole-v1, with .* 2 actions, and Pendulum-v1, with .* 1 continuous"),
        (f"{cue('Cue')},tests.toy_envs:Match", "both .*Cue, with .* and .*Match, with"),
        ("CartPole-v1,cartpole", "names CartPole-v1 twice"),
        ("Pong,ALE/Boxing-v5", "Pong and ALE/Boxing-v5 differ in frame skip or sticky actions"),
        (f"{cue('Masked')},{cue('Party')}", "Party cannot be one of several tasks"),
        (",", "from 1 to 256"),
    ],
)
def test_tasks_that_cannot_be_joined_are_refused_by_name(env, why):
    with pytest.raises(UsageError, match=why):
        resolve({"env": env})


def test_atari_games_share_the_eighteen_actions_and_have_human_scores(cli):
    assert len(names := task_names("Atari57")) == 57 and {name[4:-3] for name in names} <= games().keys()
    tiny = "--frames", 1, "--fleet.unroll", 40, "--fleet.envs", 2, "--fleet.batch", 2, "--atari.max-game-frames", 140
    assert cli("train", "--serial", "--run", "run", "--env", "pong,skiing", *tiny)[0] == 0
    assert "human-normalised: median" in cli("status", "run")[1]
    result = json.loads(cli("eval", "run", "--episodes", 1, "--json")[1])
    assert result["tasks"]["pong"]["human"] == pytest.approx(100 * 20.7 / 35.3)  # For a score of 0.
    assert result["mean"] == result["human_capped_mean"] == pytest.approx((100 * 20.7 / 35.3 + 100) / 2)

    skiing = make_env(impala.Config(env="Skiing", atari={"full_action_space": True}), like=Reading(tasks=2))
    assert skiing._indexes.tolist() == [0, 0, *range(1, 9), *range(1, 9)]  # It has no button.


def test_the_score_weighs_tasks_alike_however_many_episodes_they_finish():
    def part(task, *scores):
        return ActorBatchStats("a", 0, 0, None, [(s, 1) for s in scores], [], [EnvStats(0, task, 0, len(scores))])

    rounds = Rounds(Tasks("quick,slow"), Progress())
    rated = rounds.add([part(0, 1, 1, 4), part(1, 10), part(1, 20), part(0, 0)])
    assert [[score for score, _ in each.episodes] for each in rated] == [[], [6], [], [10]]


def test_popart_keeps_each_tasks_values_and_leaves_an_absent_one_alone():
    head, features = TaskValues(5, tasks=3, adaptive=True, centered=False), torch.randn(4 * 2, 5)
    torch.nn.init.normal_(head.linear.weight)
    head.select(torch.tensor([2, 0]), torch.ones(3, 2, dtype=torch.bool))
    spread = torch.tensor([[-1.0], [0], [1]]) * torch.tensor([1000, 0.1]) * 1.5**0.5
    for times in (1, 7):
        before = head(features)
        head.rescale(times * spread)
        head.keep_outputs()
    assert head.scales.tolist() == pytest.approx([0.5, 1, 5000]) and torch.allclose(head(features), before, rtol=1e-4)
