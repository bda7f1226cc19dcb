"""The append-only logs, and winding them back to a checkpoint."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from impala.report import Progress
from impala.run.folder import RunFolder


def append_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def rewind_lines(folder: RunFolder, path: Path, progress: Progress) -> None:
    """Keep the lines up to the first that is torn or later than `progress`."""
    path.touch()
    keep = 0
    with path.open("rb") as file:
        for line in file:
            if not _is_within(line, progress):
                break
            keep += len(line)
    cut(folder, path, keep)


def cut(folder: RunFolder, path: Path, keep: int) -> None:
    """Move all but the first `keep` bytes of a file aside."""
    if path.stat().st_size > keep:
        with path.open("rb") as file, folder.aside(path.name).open("wb") as tail:
            file.seek(keep)
            shutil.copyfileobj(file, tail)
        os.truncate(path, keep)


def _is_within(line: bytes, progress: Progress) -> bool:
    try:
        record = json.loads(line)
        return bool(
            line.endswith(b"\n") and record["frames"] <= progress.frames and record["seconds"] <= progress.seconds
        )
    except (ValueError, KeyError, TypeError):
        return False
