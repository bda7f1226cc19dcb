"""Eases a resumed run into settings that differ from those of its checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from impala.checkpoints.folder import RunFolder
from impala.config.schema import Config
from impala.config.units import format_count
from impala.optim.schedules import learning_rate, warm_up_from
from impala.stats import Progress, is_solved

log = logging.getLogger(__name__)

_ENV_SETTINGS = ("env_args.", "env_wrapper", "atari.", "opponent")
_SURPRISING_RISE = 1.2


def adapted(progress: Progress, before: Config, now: Config, changes: Mapping[str, str], folder: RunFolder) -> Progress:
    """Say what has changed, and return the progress to go on from. `changes` describes each changed key."""
    if changes:
        log.warning("going on with other settings than before: %s", ", ".join(changes.values()))
    if any(key.startswith(_ENV_SETTINGS) for key in changes):
        progress = _with_new_scores(progress, folder)
    if not is_solved(progress, now.stop_at_score):
        progress = replace(progress, solved_score=None)
    return _with_warm_up(progress, before, now)


def _with_new_scores(progress: Progress, folder: RunFolder) -> Progress:
    log.warning(
        "the env's settings have changed, so the score and the best checkpoint start anew; the old best is set aside"
    )
    with folder.writing():
        for path in (folder.best, folder.passed):
            if path.exists():
                folder.move_aside(path)
    return replace(
        progress,
        score=None,
        recent_scores={},
        opening=None,
        had_head_start=True,
        eval_score=None,
        solved_score=None,
    )


def _with_warm_up(progress: Progress, before: Config, now: Config) -> Progress:
    """Raising `frames` raises the scheduled learning rate, which would undo the fine steps of a run's end."""
    if not progress.updates:
        return progress
    before_last_update = progress.frames - progress.frames // progress.updates
    if progress.warm_up:
        before_last_update = max(before_last_update, progress.warm_up.start)
    last_lr = learning_rate(before, before_last_update, progress.warm_up)
    new_lr = learning_rate(now, progress.frames, progress.warm_up)
    if new_lr == learning_rate(before, progress.frames, progress.warm_up):
        return progress  # The schedule is the same, even if it is in the middle of a warm-up.
    # Each is taken as a share of its `optim.lr`, because a rate that the user has raised is no surprise.
    is_surprise = new_lr * before.optim.lr > _SURPRISING_RISE * last_lr * now.optim.lr
    if not is_surprise or now.frames <= progress.frames:
        return progress
    warm_up = warm_up_from(now, progress.frames, last_lr)
    frames = format_count(warm_up.length)
    log.warning("the learning rate rises from %.2g to %.2g; it is warmed up over %s frames", last_lr, new_lr, frames)
    return replace(progress, warm_up=warm_up)
