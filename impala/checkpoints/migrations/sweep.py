"""Converts the folder of a sweep from format 1.

The trials of a grid or a search are stored as they were. Population-based training ran under Ray Tune, and kept
each member's lineage in a file of its own, which could be ahead of sweep.json.
"""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.migrations.config import without_retired

Record = dict[str, Any]


def migrate_sweep(record: Any, folder: Path) -> Any:
    """Return the content of sweep.json in format 2. Raises ValueError if it is damaged."""
    if not isinstance(record, dict) or "format" in record:
        return record
    if record.get("method") == "pbt":
        try:
            for trial in record.get("trials", []):
                _take_lineage_from_file(trial, folder)
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError("a trial or its lineage is incomplete") from error
    if isinstance(record.get("base"), dict):
        record["base"] = without_retired(record["base"])
    return record | {"format": 2, "defaults": {"model": {"join_inputs": False}}}


def remove_old_files(folder: Path) -> None:
    """Delete what format 2 has no use for. Call this only once the converted record is saved."""
    lineages = list(folder.glob("trials/*.lineage.json"))
    if lineages:
        shutil.rmtree(folder / "tune", ignore_errors=True)
    for path in lineages:
        with contextlib.suppress(OSError):
            path.unlink()


def _take_lineage_from_file(trial: Record, folder: Path) -> None:
    run = folder / "trials" / Path(trial["run"]).name
    path = Path(f"{run}.lineage.json")
    if not path.exists():
        return
    lineage: list[Record] = json.loads(path.read_bytes())
    trial["settings"] = lineage[-1]["settings"]

    # A stage was noted as it began, with the frames that it began at. Format 2 lists only those that have ended.
    began_at = lineage[-2]["frames"] if len(lineage) > 1 else 0
    if lineage[-1]["frames"] == began_at:
        lineage.pop()
        if lineage and Path(lineage[-1]["run"]).name != run.name:
            _finish_copying(run, lineage[-1])
    trial["lineage"] = lineage or None


def _finish_copying(run: Path, parent: Record) -> None:
    """Give a member its parent's checkpoint again, unless the member has already saved one that is later."""
    own = RunFolder(run).checkpoint_paths()
    if own and int(own[-1].stem) > parent["frames"]:
        return
    for path in RunFolder(run.with_name(Path(parent["run"]).name)).checkpoint_paths():
        if int(path.stem) == parent["frames"]:
            shutil.copy(path, f"{run}.adopted.safetensors")
