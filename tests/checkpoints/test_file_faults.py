"""Whatever moves a run's files is killed, or finds the disk full, at each of its steps in turn. Nothing may be lost."""

import contextlib
import errno
import itertools
import os
import shutil
from dataclasses import replace

import pytest

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import load_checkpoint, newest_checkpoint, read_checkpoint, save_checkpoint
from impala.checkpoints.migrations.folder import migrate_folder
from impala.checkpoints.rewind import rewind
from tests.checkpoints.runs import contents, saved
from tests.fixtures.record import HERE

NEEDS_SPACE = [(shutil, "copyfileobj"), (os, "fsync"), (os, "mkdir")]
NEEDS_NO_SPACE = [(os, "replace"), (os, "unlink"), (os, "truncate")]


class Killed(BaseException):
    pass


class Disk:
    """Lets some file operations through. After those, a killed process does no more, and a full disk takes no more."""

    def __init__(self, fault, steps):
        self.fault = fault
        self.steps_left = steps
        self.has_failed = False

    @contextlib.contextmanager
    def installed(self):
        operations = NEEDS_SPACE if self.fault == "full" else NEEDS_SPACE + NEEDS_NO_SPACE
        with pytest.MonkeyPatch.context() as patch:
            for module, name in operations:
                patch.setattr(module, name, self._guarded(getattr(module, name)))
            yield

    def _guarded(self, operation):
        def guarded(*arguments, **options):
            if self.steps_left == 0:
                self.has_failed = True
                raise Killed if self.fault == "kill" else OSError(errno.ENOSPC, "No space left on device")
            self.steps_left -= 1
            return operation(*arguments, **options)

        return guarded


def interrupted_copies(run, fault, operation):
    """Yield a copy of the run for each step at which `operation` can be interrupted, and last one where it was not."""
    for steps in itertools.count():
        copy = shutil.copytree(run, run.with_name(f"{run.name}-{steps}"))
        disk = Disk(fault, steps)
        with disk.installed(), contextlib.suppress(Killed, OSError):
            operation(RunFolder(copy))
        yield copy
        if not disk.has_failed:
            assert steps > 1
            return


def start_again(run):
    """Do to the files what the next start does, and return the progress that it goes on from."""
    folder = RunFolder(run)
    checkpoint = newest_checkpoint(folder)
    migrate_folder(folder)
    rewind(folder, checkpoint)
    return checkpoint.progress


def assert_nothing_is_lost(before, run):
    """Each file must still be whole, or be split between its own place and superseded/."""
    now = contents(run)
    set_aside = [content for path, content in now.items() if path.parts[0] == "superseded"]
    for path, content in before.items():
        if path.name == "status.json":
            continue
        kept = now.get(path, b"")
        heads = [content.removesuffix(tail) for tail in [b"", *set_aside]]
        assert any(kept.startswith(head) for head in heads), path


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("target", ["before the kept ones", "a kept one", "other weights at the newest's frames"])
def test_an_interrupted_rewind_leaves_the_run_where_it_was_or_where_it_was_going(run, fault, target):
    oldest, _, newest = saved(run)
    was = read_checkpoint(newest).progress
    if target == "other weights at the newest's frames":
        checkpoint = read_checkpoint(oldest)._replace(progress=replace(was, seconds=was.seconds + 1))
    else:
        checkpoint = read_checkpoint(oldest)
    if target == "before the kept ones":
        oldest.unlink()
    checkpoint = checkpoint._replace(config=checkpoint.config.model_copy(update={"frames": 10**6}))
    before = contents(run)

    starts = []
    for copy in interrupted_copies(run, fault, lambda folder: rewind(folder, checkpoint)):
        progress = start_again(copy)
        starts.append(progress)
        assert progress in (was, checkpoint.progress)
        assert (copy / "episodes.jsonl").read_text().count("\n") == progress.episodes
        assert_nothing_is_lost(before, copy)
    assert (starts[0], starts[-1]) == (was, checkpoint.progress)


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_an_interrupted_save_deletes_nothing_until_its_checkpoint_is_whole(run, fault):
    old = load_checkpoint(run)
    new = old._replace(progress=replace(old.progress, frames=10**6))
    for copy in interrupted_copies(run, fault, lambda folder: save_checkpoint(folder, new)):
        assert len([read_checkpoint(path) for path in saved(copy)]) >= 3
        assert start_again(copy) in (old.progress, new.progress)
    assert len(saved(copy)) == 3
    assert load_checkpoint(copy).progress == new.progress


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_an_interrupted_migration_keeps_the_best(tmp_path, fault):
    run = shutil.copytree(HERE / "format-1-later/solved", tmp_path / "run")
    shutil.copy(saved(run)[0], run / "best.safetensors")
    best = load_checkpoint(run, best=True).progress
    before = contents(run)
    for copy in interrupted_copies(run, fault, migrate_folder):
        start_again(copy)
        assert read_checkpoint(copy / "best.safetensors").progress == best
        assert_nothing_is_lost(before, copy)


def test_resume_from_best_on_a_disk_that_fills_says_so_and_loses_nothing(cli, run):
    oldest, _, newest = saved(run)
    oldest.replace(run / "best.safetensors")
    allowed_frames = int(oldest.stem), int(newest.stem)
    episodes = {path: content for path, content in contents(run).items() if path.name == "episodes.jsonl"}
    results = []

    def resume_from_best(folder):
        results.append(cli("train", "--serial", "--run", folder.path, "--resume-from", "best", "--max-time", 1e-3))

    for copy in interrupted_copies(run, "full", resume_from_best):
        code, _, err = results[-1]
        assert code == 0 or "No space left on device" in err
        assert start_again(copy).frames in allowed_frames
        assert_nothing_is_lost(episodes, copy)
        assert any(content == newest.read_bytes() for content in contents(copy).values())
    assert code == 0
