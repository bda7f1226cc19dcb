"""Going back to a checkpoint, on real serial runs."""

import shutil

import pytest
import torch

from impala.checkpoints.format import load_checkpoint, read_checkpoint, read_progress
from tests.builders import charts, lines
from tests.checkpoints.runs import BATCH, saved, train


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_checkpoint_is_skipped_and_the_logs_stay_one_curve(run, caplog, damage):
    good, older, newest = saved(run)
    for path in (older, newest):
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes({"empty": b"", "truncated": data[:-50], "flipped": data}[damage])
    episodes = len(lines(run / "episodes.jsonl"))
    with (run / "episodes.jsonl").open("a") as file:
        file.write('{"frames": 1, "sec')
    kept = read_progress(good)

    summary = train(run, frames=12 * BATCH)

    assert caplog.text.count("skipping the damaged checkpoint") == 2
    for name in ("metrics.jsonl", "episodes.jsonl"):
        for key in ("frames", "seconds"):
            values = [line[key] for line in lines(run / name)]
            assert values == sorted(values)
    steps = [step for step, _ in charts(run)["learner/entropy"]]
    assert steps == sorted(set(steps))
    assert len(steps) == summary["updates"]
    assert len(lines(run / "episodes.jsonl")) == summary["episodes"]
    assert len(lines(run / "superseded/1-episodes.jsonl")) == episodes - kept.episodes > 0
    assert all(read_checkpoint(path) for path in saved(run))


@pytest.mark.parametrize("edit", [b"\n", b"\r\n  \n", b"a note\n", None], ids=["blank", "spaces", "note", "unended"])
def test_an_edited_log_loses_nothing(run, edit):
    before = {}
    for path in (run / "metrics.jsonl", run / "episodes.jsonl"):
        rows = path.read_bytes().splitlines(keepends=True)
        before[path] = b"".join(rows)[:-1] if edit is None else edit.join([b"", *rows])
        path.write_bytes(before[path])

    train(run, frames=12 * BATCH)

    for path, content in before.items():
        assert path.read_bytes().startswith(content)
    assert not list(run.glob("superseded/*.jsonl"))
    assert b"}{" not in (run / "metrics.jsonl").read_bytes()


def test_with_its_checkpoints_deleted_a_run_says_what_it_sets_aside(run, caplog):
    episodes = (run / "episodes.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    train(run, frames=1)
    assert "no checkpoint to go on from" in caplog.text
    assert "metrics.jsonl, episodes.jsonl, tensorboard" in caplog.text
    assert (run / "superseded/1-episodes.jsonl").read_bytes() == episodes


@pytest.mark.parametrize("source", ["best", "file"])
def test_resume_from_goes_back_and_keeps_the_later_history_aside(cli, run, source):
    oldest, _, newest = saved(run)
    if source == "best":
        oldest.replace(run / "best.safetensors")
    start = read_checkpoint(run / "best.safetensors" if source == "best" else oldest)
    episodes = lines(run / "episodes.jsonl")

    flags = ["--resume-from", "BEST" if source == "best" else oldest, "--optim.lr", 0, "--max-time", 1e-3]
    assert cli("train", "--serial", "--run", run, *flags)[0] == 0

    now = load_checkpoint(run)
    assert now.progress.frames == start.progress.frames
    torch.testing.assert_close(now.state.tensors, start.state.tensors, atol=0, rtol=0)
    assert lines(run / "episodes.jsonl") + lines(run / "superseded/1-episodes.jsonl") == episodes
    assert len(lines(run / "episodes.jsonl")) == start.progress.episodes
    assert (run / f"superseded/1-{newest.name}").exists()
    assert charts(run)["learner/kl"][-1][0] == start.progress.frames
    assert train(run, max_time=None)["frames"] >= 10 * BATCH
