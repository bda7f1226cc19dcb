"""A sweep's folder, and sweep.json, which is all that it takes to go on."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import Layer, flatten
from impala.errors import UsageError
from impala.sweep.space import Settings, laid_over

OWN = "sweep.json", "trials", "config.toml", "curves.png", "tune"


class Ancestor(BaseModel):
    """A stretch of training that led to a trial's weights."""

    run: str
    frames: int  # At its end.
    settings: Settings
    score: float | None


class Trial(BaseModel):
    run: str
    settings: Settings
    seed: int
    score: float | None = None
    status: str = "waiting"  # Then running; and finished, solved, pruned, failed or interrupted.
    point: int  # Trials that differ only in their seeds share it.
    curve: list[float | None] = []  # The score at each tenth of the frames.
    error: str | None = None
    lineage: list[Ancestor] | None = None

    @property
    def is_done(self) -> bool:
        return self.status in ("finished", "solved", "pruned")


class Book(BaseModel):
    method: str
    base: Layer  # What every trial is asked for.
    shape: dict[str, Any] = {}  # What else cannot change.
    trials: list[Trial] = []
    _folder: Path

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path, method: str, base: Layer, shape: dict[str, Any]) -> Iterator[Self]:
        """Lock the folder, and read the sweep that it holds, if any."""
        file = folder / OWN[0]
        fresh = cls.model_validate_json(cls(method=method, base=base, shape=shape).model_dump_json())
        if not file.exists() and (theirs := [name for name in OWN if os.path.lexists(folder / name)]):
            raise UsageError(f"{folder} is not a sweep, and one would overwrite its {theirs[0]}; choose another --run")
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((folder / ".lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                book = cls.model_validate_json(file.read_bytes()) if file.exists() else fresh
            except BlockingIOError:
                raise UsageError(f"another sweep is using {folder}; stop it, or choose another --run") from None
            except OSError as error:
                raise UsageError(f"cannot use {folder} for a sweep: {error.strerror}") from None
            except ValidationError:
                raise UsageError(f"{file} is not a sweep's, or is damaged; choose another --run") from None
            was, now = (flatten(side.base) | side.shape | {"--method": side.method} for side in (book, fresh))
            if changed := [key for key in was | now if was.get(key) != now.get(key)]:
                raise UsageError(f"the sweep in {folder} had another {', '.join(changed)}; choose another --run")
            book._folder = folder.absolute()
            for trial in book.trials:  # It may have moved.
                trial.run = str(book._folder / "trials" / Path(trial.run).name)
            book.save()
            yield book

    @property
    def folder(self) -> Path:
        return self._folder

    def point(self, settings: Settings, seeds: range, is_new: bool = False) -> list[Trial]:
        """Return a trial for each seed, and add those that the book lacks."""
        known = [trial for trial in self.trials if trial.settings == settings and not is_new]
        point = known[0].point if known else max((trial.point + 1 for trial in self.trials), default=0)
        for seed in sorted(set(seeds) - {trial.seed for trial in known}):
            run = str(self._folder / "trials" / f"{len(self.trials):03}")
            self.trials.append(trial := Trial(run=run, settings=settings, seed=seed, point=point))
            known.append(trial)
        return known

    def points(self) -> list[list[Trial]]:
        grouped: dict[int, list[Trial]] = {}
        for trial in self.trials:
            grouped.setdefault(trial.point, []).append(trial)
        return list(grouped.values())

    def layer(self, trial: Trial) -> dict[str, Any]:
        return laid_over(self.base, trial.settings | {"seed": trial.seed})

    def save(self) -> None:
        with (folder := RunFolder(self._folder)).writing():
            folder.replace(self._folder / OWN[0], self.model_dump_json(indent=2).encode() + b"\n")
