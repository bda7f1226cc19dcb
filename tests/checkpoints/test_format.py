"""Reading and writing checkpoints, and which of them a run keeps."""

from dataclasses import replace

import pytest
import torch

from impala.checkpoints.container import pack, unpack
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import (
    FORMAT,
    Damaged,
    checkpoint_bytes,
    load_checkpoint,
    read_checkpoint,
    read_progress,
    save_checkpoint,
)
from impala.errors import Diverged, UsageError
from impala.stats import Progress, ScoreSum, WarmUp
from tests.checkpoints.runs import BATCH, contents, rewrite_metadata, saved, train


def test_a_checkpoint_reads_back_as_it_was_written(run, tmp_path):
    progress = Progress(
        frames=7,
        warm_up=WarmUp(5, 2, 0.25),
        recent_scores={"a": (ScoreSum(2, 3.0, 5.0),)},
        opening=(1.0, 0.5),
        solved_score=-0.1,
    )
    written = load_checkpoint(run)._replace(progress=progress)
    path = tmp_path / "copy.safetensors"
    path.write_bytes(checkpoint_bytes(written))

    read = read_checkpoint(path)

    assert (read.config, read.spec, read.progress) == (written.config, written.spec, progress)
    assert read_progress(path) == progress
    assert "algorithm.agent.policy.linear.weight" in read.state.roles.bounded
    torch.testing.assert_close(read.state.tensors, written.state.tensors, atol=0, rtol=0)


def test_a_changed_format_number_is_damage_and_not_a_newer_format(run):
    path = saved(run)[-1]
    path.write_bytes(path.read_bytes().replace(f'"format":"{FORMAT}"'.encode(), b'"format":"9"'))
    with pytest.raises(Damaged, match="checksum"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": lambda _: str(FORMAT + 1)}, f"has format {FORMAT + 1}.*upgrade it"),
        ({"config": lambda text: "novelty = 1\n" + text}, r"upgrade it\nunknown setting 'novelty'"),
    ],
    ids=["format", "setting"],
)
def test_a_checkpoint_of_a_newer_release_is_refused_and_not_taken_for_damage(run, change, words):
    rewrite_metadata(saved(run)[-1], **change)
    before = contents(run)
    with pytest.raises(UsageError, match=words):
        train(run, frames=10**5)
    assert contents(run) == before


def test_with_every_checkpoint_damaged_nothing_is_overwritten(run):
    for path in saved(run):
        path.write_bytes(b"junk")
    before = contents(run)
    with pytest.raises(UsageError, match="every checkpoint"):
        train(run, frames=10**6)
    assert contents(run) == before


def test_the_last_three_are_kept_in_the_order_of_their_frames(run):
    checkpoint = load_checkpoint(run)
    for path in saved(run):
        path.unlink()
    for frames in (9, 10, 99, 100, 1000):
        progress = replace(checkpoint.progress, frames=frames)
        save_checkpoint(RunFolder(run), checkpoint._replace(progress=progress))
    assert [read_progress(path).frames for path in saved(run)] == [99, 100, 1000]


def test_weights_that_are_not_finite_are_not_saved(run):
    before = contents(run)
    checkpoint = load_checkpoint(run)
    checkpoint.state.tensors["algorithm.agent.value.linear.bias"][0] = torch.nan
    with pytest.raises(Diverged, match="not finite"):
        save_checkpoint(RunFolder(run), checkpoint)
    assert contents(run) == before


def test_a_checkpoint_in_which_training_had_diverged_is_passed_over(run):
    *_, sound, newest = saved(run)
    metadata, tensors = unpack(newest)
    tensors["algorithm.agent.policy.linear.weight"] += 1e20
    newest.write_bytes(pack(metadata, tensors))

    assert load_checkpoint(run).progress == read_progress(sound)
    assert train(run, frames=12 * BATCH)["status"] == "finished"
    assert (run / f"superseded/1-{newest.name}").exists()


def test_a_folder_stands_for_the_checkpoint_that_solved_it_or_else_its_newest(run):
    oldest, _, newest = saved(run)
    assert load_checkpoint(run).progress == read_progress(newest)
    (run / "passed.safetensors").write_bytes(oldest.read_bytes())
    assert load_checkpoint(run).progress == read_progress(oldest)
    assert load_checkpoint(run, best=True).progress == read_progress(run / "best.safetensors")


@pytest.mark.parametrize("name", ["missing", "config.toml", "x" * 5000], ids=["missing", "other file", "long name"])
@pytest.mark.parametrize("best", [False, True])
def test_what_is_no_checkpoint_is_refused(run, name, best):
    with pytest.raises(UsageError, match=r"is (not|neither) a"):
        load_checkpoint(run / name, best=best)
