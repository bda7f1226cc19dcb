import os

import pytest

from impala.launch.learner import auto_actors
from impala.system import machine


def write_cgroups(folder, files):
    for name, text in (files | {"membership": "0::/jobs/mine"}).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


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
    write_cgroups(tmp_path, files)
    assert machine.cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(("cores", "actors", "threads"), [(1, 1, 1), (2, 2, 1), (8, 7, 2), (64, 8, 8)])
def test_a_run_is_sized_to_the_machine(monkeypatch, cores, actors, threads):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    assert auto_actors("auto") == actors
    assert machine.learner_threads() == threads


@pytest.mark.parametrize(("cores", "actors"), [(1, 1), (4, 3), (16, 14), (64, 59), (512, 256)])
def test_beside_a_gpu_actors_take_the_cores_that_the_learner_leaves(monkeypatch, cores, actors):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("impala.build.device._cuda_failure", lambda: None)
    assert auto_actors("auto") == actors
    assert auto_actors("cpu") <= 8


@pytest.mark.parametrize("file", ["jobs/memory.max", "memory/jobs/mine/memory.limit_in_bytes"])
def test_memory_respects_a_containers_limit(tmp_path, file):
    write_cgroups(tmp_path, {"memory.max": "max", file: "1000000"})
    assert machine.memory(tmp_path, tmp_path / "membership") == 1_000_000
