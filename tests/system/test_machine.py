import os
import re
from unittest import mock

import pytest
import torch

from impala.build.device import choose_device
from impala.errors import UsageError
from impala.launch.learner import auto_actors
from impala.system import machine


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "100000 100000"}, 1),
        ({"jobs/cpu.max": "250000 100000", "jobs/mine/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_respect_a_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"membership": "0::/jobs/mine"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(("cores", "actors", "threads"), [(1, 1, 1), (2, 2, 1), (8, 7, 2), (64, 8, 8)])
def test_a_run_is_sized_to_the_machine(monkeypatch, cores, actors, threads):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    assert (auto_actors("auto"), machine.learner_threads()) == (actors, threads)


@pytest.mark.parametrize(("cores", "actors"), [(1, 1), (4, 3), (16, 14), (64, 59), (512, 256)])
def test_beside_a_gpu_actors_take_the_cores_that_the_learner_leaves(monkeypatch, cores, actors):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr("impala.build.device._try_cuda", lambda: None)
    assert auto_actors("auto") == actors and auto_actors("cpu") <= 8


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Put an nvidia-smi on the path that gives this answer."""

    def install(answer, cuda="13.0", script='echo "$ANSWER"'):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
        monkeypatch.setenv("ANSWER", answer)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return install


@pytest.mark.parametrize(
    ("cuda", "words"),
    [("13.0", "has driver 535.183.01, and torch .* needs 580 or later; upgrade the driver"), (None, "has no CUDA")],
)
def test_a_card_that_torch_cannot_reach_is_named_with_the_remedy(card, caplog, cuda, words):
    card("NVIDIA A10, 535.183.01, 8.6", cuda)
    assert choose_device("auto").type == "cpu"
    assert re.search(words, caplog.text) and "NVIDIA A10" in caplog.text and "WARNING" in caplog.text
    with pytest.raises(UsageError, match=words):
        choose_device("cuda")


def test_a_card_that_torch_has_no_kernels_for_is_named(card, caplog, monkeypatch):
    card("GeForce GTX 1080, 580.65, 6.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available\nand more")))
    assert choose_device("auto").type == "cpu"
    assert "GTX 1080 (driver 580.65, compute capability 6.1): no kernel image is available;" in caplog.text


def test_a_driver_too_old_to_give_the_capability_is_still_found(card):
    card("Tesla K80, 470.256.02", script='case "$1" in *compute_cap*) exit 2;; esac; echo "$ANSWER"')
    assert machine.nvidia_cards() == [("Tesla K80", "470.256.02", None)]


def test_a_card_with_no_driver_is_found_on_the_bus(card, tmp_path):
    card("", script="exit 9")
    for place, vendor, kind in (("01", "0x10de", "0x030200"), ("02", "0x10de", "0x040300"), ("03", "0x8086", "0x0300")):
        (device := tmp_path / "bus" / place).mkdir(parents=True)
        (device / "vendor").write_text(vendor)
        (device / "class").write_text(kind)
    assert machine.nvidia_cards(tmp_path / "bus") == [("NVIDIA card at PCI 01", None, None)]


def test_nothing_is_said_of_a_card_that_the_user_turned_down(card, caplog, monkeypatch):
    card("NVIDIA A10, 535.183.01, 8.6")
    choose_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    choose_device("auto")
    assert caplog.text == ""
