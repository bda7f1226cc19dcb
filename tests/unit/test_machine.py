import os

import pytest

from impala import machine
from impala.launch.learner import auto_actors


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
    assert (auto_actors(), machine.learner_threads()) == (actors, threads)
