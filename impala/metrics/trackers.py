"""The process that talks to Weights & Biases or MLflow. It reads JSON lines: the config, rows, and last the status."""

import contextlib
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from impala.checkpoints.folder import RunFolder
from impala.config.defaults import flatten
from impala.system.text import one_line

_PROJECT = "impala"
_MLFLOW_STATES = {"failed": "FAILED", "interrupted": "KILLED"}

Remember = Callable[[str], None]


def to_wandb(
    folder: Path, settings: dict[str, Any], known: str | None, remember: Remember, lines: Iterator[Any]
) -> None:
    import wandb

    remember(known := known or uuid.uuid4().hex[:12])
    project, home = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_DIR", folder)
    quiet = wandb.Settings(console="off", silent=True)
    name = os.environ.get("WANDB_NAME", folder.name)
    run = wandb.init(project=project, dir=home, id=known, name=name, resume="allow", settings=quiet)
    run.config.update(settings, allow_val_change=True)
    run.define_metric("*", step_metric="frames")  # Its own step may not go back, as a resumed run's frames can.
    for line in lines:
        if isinstance(line, str):
            run.finish(exit_code=int(line == "failed"))
        else:
            run.log(_numbers(line))


def to_mlflow(
    folder: Path, settings: dict[str, Any], known: str | None, remember: Remember, lines: Iterator[Any]
) -> None:
    import mlflow

    if not os.environ.keys() & {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} and known is None:
        mlflow.set_experiment(_PROJECT)
    run = mlflow.start_run(run_id=known, run_name=None if known else folder.name)
    remember(run.info.run_id)
    texts = {_mlflow_name(key): str(value)[:500] for key, value in settings.items()}
    # A parameter cannot change, so what a resume has changed is a tag.
    mlflow.log_params({key: text for key, text in texts.items() if key not in run.data.params})
    mlflow.set_tags({f"resumed.{key}": text for key, text in texts.items() if run.data.params.get(key, text) != text})
    for line in lines:
        if isinstance(line, str):
            mlflow.end_run(_MLFLOW_STATES.get(line, "FINISHED"))
        else:
            mlflow.log_metrics({_mlflow_name(key): value for key, value in _numbers(line).items()}, line["frames"])


TRACKERS = {"wandb": to_wandb, "mlflow": to_mlflow}


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if value is not None}


def _mlflow_name(key: str) -> str:
    return re.sub(r"[^\w./-]|\.\.|//|^[./]|[./]$", "_", key)[:240]


def main(path: str, descriptor: str) -> int:
    folder, ids = RunFolder(Path(path)), {}
    with contextlib.suppress(OSError, ValueError):
        ids = json.loads(folder.tracking.read_bytes())
    with os.fdopen(int(descriptor), encoding="ascii") as pipe:
        lines = map(json.loads, pipe)
        name = (config := next(lines))["track"]

        def remember(known: str) -> None:
            if ids.get(name) != known:
                folder.tracking.write_text(json.dumps(ids | {name: known}))

        try:
            TRACKERS[name](folder.path, flatten(config), ids.get(name), remember, lines)
        except Exception as error:
            print(one_line(f"warning: {name} has failed, and training goes on without it: {error}"), file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
