"""The training score is a fair mean."""

import pytest

from impala.checkpoints.format import load_checkpoint
from impala.envs.multitask import Tasks
from impala.metrics.scores import WholeDeliveries, with_scores
from impala.stats import ActorBatchStats, EnvStats, Episode, Progress
from tests.builders import lines
from tests.run.runs import BATCH, EVERY_UPDATE, own, read_json, train


def played(*scores, env=0, task=0):
    return EnvStats(env, task, frames=len(scores), episodes=[Episode(score, 1) for score in scores])


def after(batches, tasks="only", envs_at_play=1):
    progress = Progress()
    for envs in batches:
        progress = with_scores(progress, envs, Tasks(tasks), envs_at_play)
    return progress


def test_the_score_is_of_the_fewest_latest_batches_that_hold_a_window_of_episodes():
    batches = [[played(*[100] * 15)], [played(*[1] * 15)], [played(*[4] * 5)]]
    assert after(batches).score == (15 * 1 + 5 * 4) / 20
    assert after(batches, envs_at_play=21).score == pytest.approx((15 * 100 + 15 * 1 + 5 * 4) / 35)


def test_a_game_that_is_split_over_two_batches_counts_whole_or_not_at_all():
    deliveries = WholeDeliveries(envs=3)
    winner, loser, other_loser = played(2, env=0), played(-1, env=1), played(-1, env=2)

    first = deliveries.add([ActorBatchStats("a", 0, [winner, loser, other_loser]), ActorBatchStats("b", 0, [winner])])
    second = deliveries.add([ActorBatchStats("b", 0, [loser, other_loser])])

    assert first == second == [winner, loser, other_loser]


def test_tasks_weigh_alike_however_many_episodes_they_finish():
    assert after([[played(1, 1, 4, task=0)]], "quick,slow").score is None
    assert after([[played(1, 1, 4, task=0), played(10, task=1)]], "quick,slow").score == 6


@pytest.mark.parametrize("batch", [8, 12], ids=["whole deliveries", "split deliveries"])
def test_every_sub_env_of_a_vector_env_counts_in_the_score(tmp_path, batch):
    fleet = {"envs": 8, "batch": batch}
    summary = train(tmp_path, env=own("unequal"), fleet=fleet, frames=2 * BATCH, checkpoint_every=EVERY_UPDATE)
    assert summary["score"] == pytest.approx(1.5)
    assert {round(row["score"], 9) for row in lines(tmp_path / "metrics.jsonl")} == {1.5}


def test_a_task_that_never_ends_is_named_and_the_others_are_scored_in_flat_memory(tmp_path, caplog):
    summary = train(tmp_path, env=[own("Scripted"), own("endless")], frames=30 * BATCH)

    assert summary["score"] == summary["best_score"] == 1
    assert summary["tasks"][own("endless")]["score"] is None
    assert f"no episode of {own('endless')} has ended" in read_json(tmp_path / "status.json")["health"]
    assert f"no episode of {own('endless')} has ended" in caplog.text
    assert len(load_checkpoint(tmp_path).progress.recent_scores[own("Scripted")]) == 2
