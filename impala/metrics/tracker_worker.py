"""The process that talks to Weights & Biases or MLflow.

It reads JSON lines from a pipe: first the config, then rows of metrics, and last the run's outcome as a string.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import flatten
from impala.system.text import one_line

_PROJECT = "impala"
_MLFLOW_STATES = {"failed": "FAILED", "interrupted": "KILLED"}
_MLFLOW_LONGEST_NAME = 240
_MLFLOW_LONGEST_VALUE = 500


class TrackedIds:
    """tracking.json, which lets a resumed run go on as the same tracked run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ids: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            self._ids = json.loads(path.read_bytes())

    def get(self, tracker: str) -> str | None:
        return self._ids.get(tracker)

    def remember(self, tracker: str, run_id: str) -> None:
        if self._ids.get(tracker) != run_id:
            self._ids[tracker] = run_id
            self._path.write_text(json.dumps(self._ids))


def send_to_wandb(folder: Path, settings: dict[str, Any], ids: TrackedIds, lines: Iterator[Any]) -> None:
    import wandb

    run_id = ids.get("wandb") or uuid.uuid4().hex[:12]
    ids.remember("wandb", run_id)
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", _PROJECT),
        dir=os.environ.get("WANDB_DIR", folder),
        id=run_id,
        name=os.environ.get("WANDB_NAME", folder.name),
        resume="allow",
        settings=wandb.Settings(console="off", silent=True),
    )
    run.config.update(settings, allow_val_change=True)
    # W&B's own step may never go back, but a resumed run's frames can.
    run.define_metric("*", step_metric="frames")
    for line in lines:
        if isinstance(line, str):
            run.finish(exit_code=int(line == "failed"))
        else:
            run.log(_numbers(line))


def send_to_mlflow(folder: Path, settings: dict[str, Any], ids: TrackedIds, lines: Iterator[Any]) -> None:
    import mlflow

    run_id = ids.get("mlflow")
    has_experiment = "MLFLOW_EXPERIMENT_NAME" in os.environ or "MLFLOW_EXPERIMENT_ID" in os.environ
    if run_id is None and not has_experiment:
        mlflow.set_experiment(_PROJECT)
    run = mlflow.start_run(run_id=run_id, run_name=None if run_id else folder.name)
    ids.remember("mlflow", run.info.run_id)

    texts = {_mlflow_name(key): str(value)[:_MLFLOW_LONGEST_VALUE] for key, value in settings.items()}
    logged = run.data.params
    mlflow.log_params({key: text for key, text in texts.items() if key not in logged})
    # MLflow does not let a parameter change, so whatever a resume has changed becomes a tag.
    mlflow.set_tags({f"resumed.{key}": text for key, text in texts.items() if logged.get(key, text) != text})

    for line in lines:
        if isinstance(line, str):
            mlflow.end_run(_MLFLOW_STATES.get(line, "FINISHED"))
        else:
            metrics = {_mlflow_name(key): value for key, value in _numbers(line).items()}
            mlflow.log_metrics(metrics, step=line["frames"])


TRACKERS = {"wandb": send_to_wandb, "mlflow": send_to_mlflow}


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if value is not None}


def _mlflow_name(key: str) -> str:
    """Replace the characters that MLflow refuses, and whatever would make the name an unsafe path."""
    return re.sub(r"[^\w./-]|\.\.|//|^[./]|[./]$", "_", key)[:_MLFLOW_LONGEST_NAME]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--pipe", type=int, required=True)
    options = parser.parse_args()

    ids = TrackedIds(RunFolder(options.run).tracking)
    with os.fdopen(options.pipe, encoding="ascii") as pipe:
        lines = map(json.loads, pipe)
        config = next(lines)
        name = config["track"]
        try:
            TRACKERS[name](options.run, flatten(config), ids, lines)
        except Exception as error:
            print(one_line(f"warning: {name} has failed, and training goes on without it: {error}"), file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
