"""Reads what runs scored, from their folders or from a sweep's."""

import json
import os
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, FiniteFloat, ValidationError

from impala.checkpoints.folder import SWEEP_RECORD, SWEEP_TRIALS, RunFolder
from impala.checkpoints.migrations.config import migrate_config, retired_in_use
from impala.config.defaults import Layer, merge
from impala.config.layers import read_layer
from impala.config.schema import Config, scored_against
from impala.errors import UsageError
from impala.metrics.plot import compared_settings

_WHOLE = ("finished", "solved", "stopped")  # The ways to end that the user asked for.

RecordT = TypeVar("RecordT", bound=BaseModel)


class Result(NamedTuple):
    """How one run ended. A run with several tasks has one score, and its tasks together count as one env."""

    run: Path
    env: str
    seed: object
    frames: int | None
    score: float
    settings: Layer  # By dotted key, without the env and the seed.
    is_solved: bool


class _Summary(BaseModel):
    status: str
    score: FiniteFloat | None
    frames: int | None = None


class _Sweep(BaseModel):
    method: str


def read_results(paths: list[Path]) -> tuple[list[Result], list[str]]:
    """Return the results of the runs that have ended, and cautions about the rest."""
    cautions: list[str] = []
    folders = {}
    for path in paths:
        for folder in _runs_in(path, cautions):
            folders[folder.path.resolve()] = folder

    results: dict[str, Result] = {}
    for folder in folders.values():
        result = _read_result(folder)
        if isinstance(result, str):
            cautions.append(f"{folder.path} is left out, because {result}")
            continue
        # A copied folder, or a serial run with the same seed, would pass for evidence that runs agree.
        fields = [result.env, result.seed, result.frames, result.score, result.settings]
        identity = json.dumps(fields, sort_keys=True, default=str)
        first = results.setdefault(identity, result)
        if first is not result:
            cautions.append(f"{folder.path} is left out, because it has the seed and the score of {first.run}")
    if not results:
        raise UsageError("\n".join([*cautions, "there is no run with a final score to compare"]))
    return list(results.values()), cautions


def _runs_in(path: Path, cautions: list[str]) -> list[RunFolder]:
    if os.path.lexists(path / SWEEP_RECORD):
        if _read_record(path / SWEEP_RECORD, _Sweep).method == "pbt":
            cautions.append(f"the trials of {path} copied each other's weights, so their intervals are too narrow")
        return [RunFolder(config.parent) for config in sorted(path.glob(f"{SWEEP_TRIALS}/*/config.toml"))]
    if os.path.lexists(RunFolder(path).config):
        return [RunFolder(path)]
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it does not raise for a name that is too long
        return []  # A pattern such as runs/* also matches the figures and the logs that are kept there.
    raise UsageError(f"{path} is neither a run folder nor a sweep's")


def _read_result(folder: RunFolder) -> Result | str:
    """Return the run's result, or the reason why it has none."""
    if not folder.summary.exists():
        return "it has not ended"
    summary = _read_record(folder.summary, _Summary)
    if summary.status not in _WHOLE:
        return f"its status is {summary.status}"
    if summary.score is None:
        return "it has no score"
    layer = _whole_config(read_layer(folder.config))
    settings = compared_settings(layer)
    env = str(settings.pop("env"))
    opponent = str(settings["opponent"])
    if opponent != "none":  # A game's score means something only against the opponent that it was measured against.
        env += f" against {scored_against(opponent)}"
    is_solved = summary.status == "solved"
    return Result(folder.path, env, layer.get("seed"), summary.frames, summary.score, settings, is_solved)


def _whole_config(stored: Layer) -> Layer:
    """Add the settings that an earlier release did not store, with the values that its runs were trained with."""
    in_use = dict.fromkeys(retired_in_use(stored), True)
    return merge(Config().model_dump(exclude_none=True), migrate_config(stored), in_use)


def _read_record(path: Path, kind: type[RecordT]) -> RecordT:
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValidationError, ValueError, RecursionError):
        raise UsageError(f"{path} is damaged; restore it, or leave that folder out") from None
