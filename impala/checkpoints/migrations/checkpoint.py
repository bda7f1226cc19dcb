"""Converts a checkpoint's metadata and tensors from format 1 to format 2. Any other format passes through as it is."""

import json
from pathlib import Path

import tomli_w
from pydantic import TypeAdapter
from torch import Tensor

from impala.checkpoints.container import Metadata
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.migrations.config import migrate_config
from impala.checkpoints.migrations.progress import OldProgress, migrate_progress
from impala.checkpoints.migrations.spec import migrate_spec, needs_env
from impala.checkpoints.migrations.tensors import migrate_tensors
from impala.config.layers import from_toml, parse_layer
from impala.stats import Progress


def is_format_1(metadata: Metadata) -> bool:
    return metadata.get("format") == "1"


def builds_env(metadata: Metadata) -> bool:
    """Say whether `migrate` will build the env that the checkpoint names, because the file lacks the env's spaces."""
    return is_format_1(metadata) and needs_env(json.loads(metadata["layout"]), metadata.get("spaces"))


def migrate_header(path: Path, metadata: Metadata) -> Metadata:
    """Return metadata whose config and progress are current. This needs no tensors, and builds no env."""
    if not is_format_1(metadata):
        return metadata
    config_text = tomli_w.dumps(migrate_config(parse_layer(metadata["config"], "the run's config")))
    # A file that was set aside keeps its name, behind a number.
    is_best_file = path.name.endswith(RunFolder(path.parent).best.name)
    old = OldProgress.model_validate_json(metadata["progress"])
    progress = migrate_progress(old, from_toml(config_text), is_best_file)
    return {"config": config_text, "progress": TypeAdapter(Progress).dump_json(progress).decode()}


def migrate(path: Path, metadata: Metadata, tensors: dict[str, Tensor]) -> tuple[Metadata, dict[str, Tensor]]:
    """Return the current form of a whole checkpoint. This may run code that it names; see `builds_env`."""
    if not is_format_1(metadata):
        return metadata, tensors
    header = migrate_header(path, metadata)
    config = from_toml(header["config"])
    spec = migrate_spec(json.loads(metadata["layout"]), metadata.get("spaces"), config)
    state = migrate_tensors(tensors, spec.tasks)
    rest = {"format": "2", "spec": spec.model_dump_json(), "roles": state.roles.model_dump_json()}
    return header | rest, state.tensors
