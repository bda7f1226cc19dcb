"""What a run does about divergence, outliers, other people's files and changes of mind. All on real serial runs."""

import json
import math
import re
import shutil
import signal
import time

import pytest
import torch
from torch import nn

import impala
from impala.algorithms.impala import Impala
from impala.checkpoints import format as checkpoints
from impala.checkpoints import rewind
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import AGENT, best_checkpoint, find_checkpoint, read_checkpoint, save_checkpoint
from impala.errors import RunError, UsageError
from impala.learner.divergence import check_sound
from impala.nets.normalizers import Normalizer
from impala.run import state as recorder
from impala.spec import Input
from impala.system import machine, timeouts
from tests import toy_envs
from tests.builders import charts, lines, toy
from tests.checkpoints.test_run_folder import BATCH, contents, finished, run, saved, train  # noqa: F401

# ruff: noqa: F811


def poison(monkeypatch, steps):
    """Make these gradient steps, counted from 0, give NaN."""
    loss, count = Impala.loss, iter(range(10**9))

    def poisoned(*arguments):
        losses, metrics = loss(*arguments)
        return losses * (math.nan if next(count) in steps else 1), metrics

    monkeypatch.setattr(Impala, "loss", poisoned)


@pytest.mark.parametrize("report_every", [1e9, 0], ids=["noticed at the end", "noticed at once"])
def test_a_run_that_diverges_once_goes_back_says_so_and_finishes(run, monkeypatch, caplog, report_every):
    before = find_checkpoint(run).progress
    monkeypatch.setattr(timeouts, "REPORT_EVERY", report_every)
    poison(monkeypatch, [5])
    summary = train(run, frames=14 * BATCH, checkpoint_every=1000)
    assert summary["status"] == "finished" and f"going back to {before.frames / 1000:.3g}k frames" in caplog.text
    frames = [line["frames"] for line in lines(run / "metrics.jsonl")]
    assert frames == sorted(frames) and len(lines(run / "episodes.jsonl")) == summary["episodes"]


@pytest.mark.parametrize("lr", [1e5, 1e12, 1e38])
@pytest.mark.parametrize("resumed", [True, False])
def test_a_rate_that_keeps_diverging_ends_the_run_with_a_sound_checkpoint_that_resumes(run, lr, resumed):
    if not resumed:
        shutil.rmtree(run)
    with pytest.raises(RunError, match="keeps diverging"):
        train(run, env="CartPole-v1", frames=60 * BATCH, optim={"lr": lr}, checkpoint_every=1000)
    assert json.loads((run / "status.json").read_text())["state"] == "failed"
    for path in [*saved(run), *run.glob("best.*")]:
        assert max(t.abs().max() for name, t in read_checkpoint(path).tensors.items() if name.endswith("weight")) < 1e4
    assert find_checkpoint(run).progress.updates == (11 if resumed else 0)
    assert train(run, frames=14 * BATCH, optim={"lr": 0})["status"] == "finished"


def test_a_ruin_that_an_earlier_release_saved_is_passed_over(run, monkeypatch):
    ruin = read_checkpoint(saved(run)[-1])
    ruin.tensors[AGENT + "policy.linear.weight"] += 1e20
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "check_sound", lambda _: None)
        save_checkpoint(RunFolder(run), ruin)
    assert train(run, frames=14 * BATCH)["status"] == "finished"
    check_sound(find_checkpoint(run).tensors)


@pytest.mark.parametrize("batch", [0, 5])
@pytest.mark.parametrize("size", [1e4, -1e9])
def test_an_outlier_hardly_moves_the_statistics_and_a_lasting_change_comes_through(batch, size):
    normalizer = Normalizer(Input(kind="vector", shape=(2,), dtype="float32"), adaptive=True)
    batches = 7 + 0.1 * torch.randn(40, 500, 2, generator=torch.Generator().manual_seed(0))
    batches[batch, 3] = size
    batches[20:, :, 1] += 1000
    for number, rows in enumerate(batches):
        normalizer.update(rows)
        if number == 19:
            assert normalizer.variance.sqrt().tolist() == pytest.approx([0.1, 0.1], rel=0.1)
    assert normalizer.mean[1] > 400


@pytest.mark.parametrize("batch", [0, 2])
def test_an_outlier_does_not_flatten_a_feature_that_is_mostly_or_so_far_constant(batch):
    normalizer = Normalizer(Input(kind="vector", shape=(1,), dtype="float32"), adaptive=True)
    batches = (torch.rand(40, 500, 1, generator=torch.Generator().manual_seed(0)) < 0.3).float()
    batches[1:3] = batches[0] * (batch == 0)
    batches[0] *= batch == 0
    batches[batch, 3] = 1e6
    for rows in batches:
        normalizer.update(rows)
    assert normalizer.variance.sqrt().item() == pytest.approx(0.46, rel=0.15)


def test_a_run_shrugs_off_an_enormous_observation_and_names_the_actor(tmp_path, caplog):
    toy_envs.GLITCHED.clear()
    summary = train(tmp_path, env=toy("glitching"), env_args={"at": 300}, stop_at_score=150, frames=100_000)
    assert summary["status"] == "solved" and caplog.text.count("local sent an observation of 1e+04") == 1
    assert find_checkpoint(tmp_path).tensors[AGENT + "inputs.0.variance"].max() < 2


@pytest.mark.parametrize("name", ["status.json", "config.toml", "metrics.jsonl", "checkpoints/mine.pt", "videos/a.mp4"])
def test_a_folder_of_the_users_own_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("seed = 1")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=f"not a run folder.*{name.partition('/')[0]}"):
        train(tmp_path, env="CartPole-v1", frames=1)
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == "seed = 1"


def test_other_files_and_empty_folders_do_not_stop_a_run(tmp_path):
    (tmp_path / "slurm.log").write_text("mine")
    (tmp_path / "tensorboard").mkdir()
    assert (
        train(tmp_path, env="CartPole-v1", frames=1)["updates"] == 1 and (tmp_path / "slurm.log").read_text() == "mine"
    )


@pytest.mark.parametrize("edit", [b"\n", b"\r\n  \n", b"a note\n", None], ids=["blank", "spaces", "note", "unended"])
def test_an_edited_log_loses_nothing(run, edit):
    before = {}
    for path in (run / "metrics.jsonl", run / "episodes.jsonl"):
        rows = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(rows)[:-1] if edit is None else edit.join([b"", *rows]))
        before[path] = path.read_bytes()
    train(run, frames=12 * BATCH)
    assert all(path.read_bytes().startswith(text) for path, text in before.items())
    assert not list(run.glob("superseded/*.jsonl")) and b"}{" not in (run / "metrics.jsonl").read_bytes()


def test_with_its_checkpoints_deleted_a_run_says_what_it_sets_aside(run, caplog):
    episodes = (run / "episodes.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    train(run, frames=1)
    assert "no checkpoint to go on from" in caplog.text and "metrics.jsonl, episodes.jsonl, tensorboard" in caplog.text
    assert (run / "superseded/1-episodes.jsonl").read_bytes() == episodes


def test_a_resume_reads_only_a_few_lines_of_a_long_log(run, monkeypatch):
    first, *rest = (run / "episodes.jsonl").read_text().splitlines(keepends=True)
    (run / "episodes.jsonl").write_text(text := first * 200_000 + "".join(rest))
    parsed, loads = [], json.loads
    monkeypatch.setattr(rewind.json, "loads", lambda line, **options: parsed.append(line) or loads(line, **options))
    train(run, frames=12 * BATCH)
    assert len(parsed) < 200 and (run / "episodes.jsonl").read_text().startswith(text)


def enormous_torso(shape):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Linear(8, 8 * 10**9))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "--fleet.batch 65536",
            r"batches would take 12\d.\d GB or more, and this machine has 2.0 GB; lower --fleet.batch",
        ),
        ("--fleet.batch 256 --optim.minibatch 1M --atari.screen-size 160", "minibatch.*--optim.minibatch"),
        ("--replay.ratio 1 --replay.frames 1B --replay.megabytes 260k", "replay would take 260.0 GB"),
        ("--model.core lstm --model.core-size 4096", r"model would take \d.\d GB.*--model.core-size"),
        (
            f"--env CartPole-v1 --model.torso {__name__}:enormous_torso",
            r"model would take [\d,]{3,}.\d GB.*--model.torso",
        ),
    ],
)
def test_what_would_not_fit_is_refused_with_its_size_and_its_setting(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr(machine, "memory", lambda: 2 * 10**9)
    code, _, err = cli("train", "--serial", *flags.split())
    assert code == 2 and re.search(words, err) and not list(tmp_path.iterdir())


def test_a_second_ctrl_c_saves_whether_the_run_is_stuck_or_saving(run, monkeypatch):
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.05)
        signal.raise_signal(signal.SIGINT)

    save = recorder.save_checkpoint
    monkeypatch.setattr(recorder, "save_checkpoint", lambda *given: press_twice() or save(*given))
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 0)
    for updates, act in ((13, lambda: signal.raise_signal(signal.SIGINT)), (16, press_twice)):
        config = impala.Config(frames="1M", checkpoint_every=1000)
        callback = lambda row: act() if row["updates"] == updates else None  # noqa: B023, E731
        with pytest.raises(KeyboardInterrupt):
            impala.train(config, run, serial=True, callback=callback)
        assert json.loads((run / "summary.json").read_text())["status"] == "interrupted"
        assert find_checkpoint(run).progress.updates == updates


def test_a_resume_says_what_differs_and_another_env_starts_its_scores_anew(tmp_path, caplog):
    train(tmp_path, env=toy("Counter"), frames=10 * BATCH)
    assert train(tmp_path, stop_at_score=7, frames=11 * BATCH)["status"] == "solved"
    assert best_checkpoint(tmp_path).progress.own_score == 7
    train(tmp_path, optim={"lr": 0.5})
    assert "were not applied: optim.lr 0.002 → 0.5" in caplog.text
    train(tmp_path, env_args={"pay": 2}, frames=25 * BATCH, stop_at_score=None)
    assert "env_args.pay None → 2" in caplog.text and best_checkpoint(tmp_path).progress.own_score == 2
    assert read_checkpoint(tmp_path / "superseded/1-best.safetensors").progress.own_score == 7


def test_extending_a_finished_run_warms_its_rate_up_and_says_so(tmp_path, caplog):
    settings = {"env": toy("Counter"), "optim": {"lr": 0.01}, "fleet": {"unroll": 4}, "checkpoint_every": 1e-6}
    ended = train(tmp_path, frames=2000, **settings)["frames"]
    train(tmp_path, frames=4000)
    rates = [line["lr"] for line in lines(tmp_path / "metrics.jsonl") if line["frames"] > ended and "lr" in line]
    assert "warmed up" in caplog.text and rates[0] < 0.0005 and rates[:4] == sorted(rates[:4])
    assert max(rates) == pytest.approx(0.0045, rel=0.1)


def test_a_moved_run_and_a_name_with_a_line_break_are_named_rightly(cli, run, tmp_path):
    moved = run.rename(tmp_path / "two\nlines")
    code, out, _ = cli("train", "--run", moved)
    assert code == 0 and out.count("\n") == 1 and out.endswith("two\\nlines\n")
    assert cli("train", "--run", moved, "--algo", "ppo")[2].count("\n") == 1


@pytest.mark.parametrize("source", ["best", "file"])
def test_resume_from_goes_back_and_keeps_the_later_history_aside(cli, run, source):
    path = run / "best.safetensors" if source == "best" else saved(run)[-3]
    start, episodes, last = read_checkpoint(path), lines(run / "episodes.jsonl"), saved(run)[-1]
    flags = ["--resume-from", "BEST" if source == "best" else path, "--optim.lr", 0, "--max-time", 1e-3]
    assert cli("train", "--serial", "--run", run, *flags)[0] == 0
    now = find_checkpoint(run)
    assert now.progress.frames == start.progress.frames < int(last.stem)
    assert all(now.tensors[name].equal(value) for name, value in start.tensors.items())
    assert lines(run / "episodes.jsonl") + lines(run / "superseded/1-episodes.jsonl") == episodes
    assert len(lines(run / "episodes.jsonl")) == start.progress.episodes
    assert (run / f"superseded/1-{last.name}").exists() and charts(run)["learner/kl"][-1][0] == start.progress.frames
    assert train(run, max_time=None)["frames"] >= 10 * BATCH
