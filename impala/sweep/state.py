"""A sweep's folder, and sweep.json: the one record of its trials, and all that it takes to go on."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from impala.checkpoints.folder import SWEEP_NAMES, SWEEP_RECORD, RunFolder, refuse_nesting
from impala.checkpoints.migrations.sweep import migrate_sweep, remove_old_files
from impala.config.defaults import Layer, flatten, merge
from impala.errors import UsageError
from impala.sweep.secrets import holds_a_secret, without_secrets
from impala.sweep.space import Dimension, Settings, identity, with_settings

_SAVING_SHARE = 0.02  # The most of a sweep's time that goes to rewriting its record.
_FREE_SAVING_SECONDS = 0.02  # A record that is saved this quickly is saved at every change.
CURVE_POINTS = 10

TrialStatus = Literal["waiting", "running", "finished", "solved", "pruned", "failed", "interrupted"]


class _Stored(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # An env's argument may be infinite.


class Ancestor(_Stored):
    """A stage of population-based training that led to a trial's weights."""

    run: str
    frames: int  # At its end.
    settings: Settings
    score: float | None

    def move_to(self, folder: Path) -> None:
        self.run = _run_in(folder, Path(self.run).name)


class Trial(_Stored):
    """One run of a sweep. Only its own methods change it."""

    run: str  # Its run folder.
    settings: Settings
    seed: int
    score: float | None = None
    status: TrialStatus = "waiting"
    point: int  # Trials that differ only in their seeds share it.
    curve: list[float | None] = []  # The score at each tenth of the frames.
    error: str | None = None
    lineage: list[Ancestor] | None = None

    @property
    def name(self) -> str:
        return Path(self.run).name

    @property
    def is_done(self) -> bool:
        """Whether a later start of the sweep leaves it alone."""
        return self.status in ("finished", "solved", "pruned")

    @property
    def is_under_way(self) -> bool:
        return self.status in ("waiting", "running")

    def requeue(self, typed_settings: Settings | None = None) -> None:
        """Wait to be run again. `typed_settings` replace the stored ones, because JSON has no dates."""
        self.status = "waiting"
        if typed_settings is not None:
            self.settings = typed_settings

    def start(self) -> None:
        self.status = "running"
        self.error = None

    def note_progress(self, score: float | None, tenths: int) -> None:
        """Take the latest score, if there is one, and extend the curve to the tenths of the frames that are done."""
        if score is not None:
            self.score = score
        while len(self.curve) < min(tenths, CURVE_POINTS):
            self.curve.append(score)

    def pause(self, score: float | None) -> None:
        self.status = "waiting"
        self.score = score

    def finish(self, score: float | None, is_solved: bool) -> None:
        self.status = "solved" if is_solved else "finished"
        self.score = score
        self.note_progress(score, CURVE_POINTS)

    def prune(self) -> None:
        self.status = "pruned"

    def fail(self, error: str) -> None:
        self.status = "failed"
        self.score = None
        self.error = error

    def interrupt(self) -> None:
        self.status = "interrupted"

    def end_stage(self, stage: Ancestor) -> None:
        self.lineage = [*(self.lineage or []), stage]

    def descend_from(self, parent: "Trial", settings: Settings) -> None:
        """Take the lineage of the trial whose weights this one has copied, and go on with new settings."""
        self.lineage = list(parent.lineage or [])
        self.settings = settings

    def move_to(self, folder: Path) -> None:
        """Point to the runs in `folder`, which is where the sweep is."""
        self.run = _run_in(folder, self.name)
        for ancestor in self.lineage or []:
            ancestor.move_to(folder)


class SweepRecord(_Stored):
    """The content of sweep.json."""

    format: Literal[2] = 2
    method: str
    base: Layer  # The settings that all trials share, without secrets.
    shape: dict[str, Any] = {}  # The other options that a later start may not change.
    # The defaults that have changed since the sweep began, so that all its trials have one network.
    defaults: dict[str, dict[str, bool | int | float]] = {}
    stage: int = 0  # The stage of population-based training that is under way, counted from 1.
    trials: list[Trial] = []

    def fixed_options(self) -> dict[str, str]:
        options = flatten(self.base) | self.shape | {"--method": self.method}
        return {key: identity(value) for key, value in options.items()}

    def begin_stage(self, stage: int) -> None:
        self.stage = stage

    def drop_secrets(self) -> None:
        self.base = without_secrets(self.base)


class SweepState:
    """A sweep's record, and the folder that holds it. No call's cost grows with the trials, except a save's."""

    def __init__(self, folder: Path, base: Layer, record: SweepRecord) -> None:
        self.folder = folder
        self.base = base  # As the user gave it, with any secrets.
        self._record = record
        self._points: dict[int, list[Trial]] = {}
        for trial in record.trials:
            self._points.setdefault(trial.point, []).append(trial)
        self._next_point = max(self._points, default=-1) + 1
        self._next_number = _first_free_number(folder, record)
        self._save_at = 0.0

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path, method: str, base: Layer, space: list[Dimension], seeds: int) -> Iterator[Self]:
        """Lock the folder, and read the sweep that it holds or begin one. Raises UsageError if it holds another."""
        asked = SweepRecord(method=method, base=without_secrets(base), shape=_shape(method, space, seeds))
        if not _holds_sweep(folder):
            refuse_nesting(folder)
            _refuse_to_overwrite(folder)
            _refuse_new_secrets(space, asked)
        with _locked(folder):
            record = _read_record(folder) if _holds_sweep(folder) else asked
            _refuse_changes(folder, record, asked)
            _refuse_new_secrets(space, record)
            _refuse_other_trials(folder, space, record)
            _take_over(folder.absolute(), record)
            state = cls(folder.absolute(), base, record)
            state.save()
            remove_old_files(folder)
            yield state

    @property
    def trials(self) -> list[Trial]:
        return self._record.trials

    @property
    def stage(self) -> int:
        return self._record.stage

    def begin_stage(self, stage: int) -> None:
        self._record.begin_stage(stage)
        self.save()

    def points(self) -> list[list[Trial]]:
        """List the trials, with those that differ only in their seeds together."""
        return list(self._points.values())

    def point_of(self, trial: Trial) -> list[Trial]:
        return self._points[trial.point]

    def add_point(self, settings: Settings, seeds: Iterable[int]) -> list[Trial]:
        """Add a trial for each seed, and return them."""
        point = self._next_point
        self._next_point += 1
        return [self.add_trial(point, settings, seed) for seed in seeds]

    def add_trial(self, point: int, settings: Settings, seed: int) -> Trial:
        run = _run_in(self.folder, f"{self._next_number:03}")
        self._next_number += 1
        trial = Trial(run=run, settings=settings, seed=seed, point=point)
        self._record.trials.append(trial)
        self._points.setdefault(point, []).append(trial)
        return trial

    def layer(self, trial: Trial) -> Layer:
        """Return all the settings that the trial is asked to run with."""
        shared = merge(self._record.defaults, self.base)
        return with_settings(shared, trial.settings | {"seed": trial.seed})

    def save(self) -> None:
        began = time.monotonic()
        content = self._record.model_dump_json(indent=2).encode() + b"\n"
        folder = RunFolder(self.folder)
        with folder.writing():
            folder.replace(self.folder / SWEEP_RECORD, content)
        ended = time.monotonic()
        self._save_at = ended + (ended - began - _FREE_SAVING_SECONDS) / _SAVING_SHARE

    def is_save_due(self) -> bool:
        """Say whether a change should be saved now.

        A large record is saved less often, because saving it for each trial would take quadratic time. A kill then
        loses little: a trial whose end was not saved is started again, and finds its run finished.
        """
        return time.monotonic() >= self._save_at


def _run_in(folder: Path, name: str) -> str:
    return str(folder / "trials" / name)


def _shape(method: str, space: list[Dimension], seeds: int) -> dict[str, Any]:
    if method == "grid":  # It may be given more values or seeds.
        return {"--vary": sorted(dimension.key for dimension in space)}
    return {"--vary": sorted(space), "--seeds": seeds}


def _holds_sweep(folder: Path) -> bool:
    return os.path.lexists(folder / SWEEP_RECORD)


def _refuse_to_overwrite(folder: Path) -> None:
    for name in SWEEP_NAMES:
        if os.path.lexists(folder / name):
            raise UsageError(f"{folder} is not a sweep, and one would overwrite its {name}; choose another --run")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another sweep is using {folder}; stop it, or choose another --run") from None
        except OSError as error:
            raise UsageError(f"cannot use {folder} for a sweep: {error.strerror}") from None
        yield


def _read_record(folder: Path) -> SweepRecord:
    path = folder / SWEEP_RECORD
    try:
        stored = migrate_sweep(json.loads(path.read_bytes()), folder)
        record = SweepRecord.model_validate(stored)
    except OSError as error:
        raise UsageError(f"cannot use {folder} for a sweep: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a sweep's, or is damaged; choose another --run") from None
    record.drop_secrets()
    return record


def _refuse_changes(folder: Path, stored: SweepRecord, asked: SweepRecord) -> None:
    before = stored.fixed_options()
    after = asked.fixed_options()
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    if changed:
        raise UsageError(f"the sweep in {folder} had another {', '.join(changed)}; choose another --run")


def _refuse_new_secrets(space: list[Dimension], record: SweepRecord) -> None:
    """Varied values are stored and printed, so none may be a secret, unless the record has it already."""
    for key, values, _ in space:
        secrets = {identity(value) for value in values if holds_a_secret(key, value)}
        if secrets and secrets - {identity(trial.settings.get(key)) for trial in record.trials}:
            remedy = f"put them in environment variables, and write {key}=from-env:FIRST,from-env:SECOND"
            raise UsageError(f"{key} holds secrets, and a sweep stores the values that it varies; {remedy}")


def _refuse_other_trials(folder: Path, space: list[Dimension], record: SweepRecord) -> None:
    """A trial's settings can name code, and are trusted as the user's own. So they must come from the user's --vary."""
    keys = {dimension.key for dimension in space}
    for trial in record.trials:
        fits = trial.settings.keys() == keys
        if fits and record.method != "grid":  # A grid runs only the points that it is given.
            fits = all(dimension.allows(trial.settings[dimension.key]) for dimension in space)
        if not fits:
            raise UsageError(
                f"trial {trial.name} in {folder} has settings that --vary does not give; choose another --run"
            )


def _take_over(folder: Path, record: SweepRecord) -> None:
    """Bring the record up to date, because the folder may have moved, and the last start may have been killed."""
    for trial in record.trials:
        trial.move_to(folder)
        if trial.status == "running":
            trial.interrupt()


def _first_free_number(folder: Path, record: SweepRecord) -> int:
    """Look on disk too, because a kill may have left the folder of a trial that the record lacks."""
    names = [trial.name for trial in record.trials]
    names += [path.name for path in folder.glob("trials/*")]
    return max((int(name) + 1 for name in names if name.isdecimal()), default=0)
