"""A sweep's choices and its book, with a formula in the place of training."""

import json
import math
import tomllib
from pathlib import Path

import pytest

from impala.sweep import scheduler as loop
from impala.sweep.runner import News
from impala.sweep.search import Tpe
from impala.sweep.space import grid, read_axes
from impala.sweep.state import Book


class Formula:
    """Its score peaks at a rate of 1e-3, and it trains on ten frames each time that it is asked."""

    def __init__(self, config, run):
        self.frames, self.is_stopped, self.run = 0, False, Path(run)
        self.best = 10 - abs(math.log10(tomllib.loads(config)["optim"]["lr"]) + 3)

    def news(self):
        self.frames += 10 * (not self.is_stopped)
        if self.frames == 100:
            self.run.mkdir(parents=True)  # It fails for a trial that is repeated.
            (self.run / "summary.json").write_text(json.dumps({"status": "finished", "score": self.best}))
        return News(
            self.frames, self.best * self.frames / 100, 0 if self.frames == 100 else 143 if self.is_stopped else None
        )

    def stop(self):
        self.is_stopped = True

    def close(self):
        pass


def test_tpe_closes_in_prunes_early_and_goes_on_from_its_book(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_TICK", 0)
    for count in (10, 24):
        with Book.opened(tmp_path, "tpe", {}, {}) as book:
            search = Tpe(book, read_axes(["optim.lr=1e-7..1"], {}), range(2), count)
            loop.run_trials(book, search, Formula, lambda: 2, frames=100)
    points = book.points()
    assert [[trial.seed for trial in point] for point in points] == [[0, 1]] * 24
    pruned = [trial for trial in book.trials if trial.status == "pruned"]
    assert len(pruned) > 10 and all(3 <= len(trial.curve) < 10 for trial in pruned)
    assert max(trial.score for trial in book.trials) > 9.8


def test_values_are_typed_as_a_run_would_hold_them_and_ranges_are_divided():
    axes = read_axes(["Optim.LR = 1e-4..1e-2", "frames=10k,1M", "env-arg.Name=a,2", "loss.lam=0.5..1"], {})
    points = grid(axes, trials=36)
    assert points[0] == {"optim.lr": 1e-4, "frames": 10_000, "env_args.Name": "a", "loss.lam": 0.5}
    assert len(points) == 36 and list(points[16].values()) == [1e-3, 10_000, 2, 0.75]
    points = grid(read_axes(["env_args.shape=[1,2],[3,[4]]", "loss.discount=0.9..0.99999"], {}), trials=None)
    assert len(points) == 8 and points[-1] == {"env_args.shape": [3, [4]], "loss.discount": 0.99999}


def test_tpe_tries_no_choice_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_TICK", 0)
    with Book.opened(tmp_path, "tpe", {}, {}) as book:
        search = Tpe(book, read_axes(["optim.lr=1,2,3"], {}), range(1), 20)
        loop.run_trials(book, search, Formula, lambda: 2, frames=100)
    assert sorted(trial.settings["optim.lr"] for trial in book.trials) == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--vary", "optim.rl=1,2"], "unknown setting 'optim.rl'; did you mean optim.lr"),
        (["--vary", "loss.entropy=1,2"], "unknown setting 'loss.entropy'"),
        (["--vary", "optim.lr=1,fast"], "optim.lr = 'fast'"),
        (["--vary", "optim.lr=2..1"], "from a lower number to a higher"),
        (["--vary", "optim.lr"], "should be KEY=A,B"),
        (["--vary", "algo=impala,pop"], "unknown algo 'pop'"),
        (["--vary", "env=CartPole-v1,Nope"], "unknown env 'Nope'"),
        (["--vary", "env_args=1,2"], "should be KEY=A,B"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "env_args.gravty=1,2"], "gravty"),
        (["--vary", "model.width=8,16", "--method", "pbt"], "cannot vary model.width"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, tmp_path, flags, why):
    code, _, err = cli("sweep", "--env", "CartPole-v1", "--run", "sweep", *flags)
    assert code == 2 and why in err and not (tmp_path / "sweep").exists()


def test_a_folder_that_is_not_this_sweeps_is_left_alone(cli, tmp_path):
    flags = "sweep", "--env", "CartPole-v1", "--vary", "optim.lr=1,2", "--run", "."
    (tmp_path / "config.toml").write_text("mine")
    assert "would overwrite its config.toml" in cli(*flags)[2]
    (tmp_path / "sweep.json").write_text('{"method": "grid", "base": {"env": "Acrobot-v1"}}')
    assert "had another env, --vary" in cli(*flags)[2] and (tmp_path / "config.toml").read_text() == "mine"
