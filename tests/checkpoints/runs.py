"""Small serial runs, and ways to look into their folders."""

import functools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import impala
from impala.checkpoints.container import pack, unpack
from impala.config.defaults import merge
from impala.system import timeouts

BATCH = 512  # Steps.
SHORT = {"fleet": {"unroll": 32}, "optim": {"passes": 2, "minibatch": 256}}


def train(run, **settings):
    """Start a run if `settings` name an env, and otherwise resume one."""
    if "env" in settings:
        settings = merge(SHORT, settings)
    return impala.train(impala.Config(**settings), run=run, serial=True)


def saved(run):
    return sorted((run / "checkpoints").iterdir())


def contents(run):
    return {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def rewrite_metadata(path, **changes):
    """Change a checkpoint's metadata, as its author could. Each change is a function of the old text."""
    metadata, tensors = unpack(path)
    for key, change in changes.items():
        metadata[key] = change(metadata[key])
    path.write_bytes(pack(metadata, tensors))


@functools.cache
def _finished_run():
    scratch = tempfile.TemporaryDirectory()
    with mock.patch.object(timeouts, "REPORT_EVERY", 1e9), mock.patch.object(torch.cuda, "is_available", lambda: False):
        train(Path(scratch.name), env="CartPole-v1", frames=10 * BATCH, checkpoint_every=1e-6)
    return scratch


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A finished run of about ten batches, with a report and a checkpoint after each."""
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1e9)
    return shutil.copytree(_finished_run().name, tmp_path / "ma course é")
