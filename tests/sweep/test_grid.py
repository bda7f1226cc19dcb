"""Grid search, and the scheduler that drives it."""

import tomllib

from impala.sweep import state as state_module
from impala.sweep.grid import Grid
from impala.sweep.space import grid_points, read_space
from impala.sweep.state import SweepState
from tests.sweep.formula import run_sweep, stored_trials


def run_grid(folder, rates, seeds, **options):
    """Return the rate and the seed of each job."""
    space = read_space([f"optim.lr={rates}"], {})
    with SweepState.opened(folder, "grid", {}, space, seeds) as state:
        grid = Grid(state, grid_points(space, None), range(seeds))
        jobs = run_sweep(state, grid, **options)
    assert grid.total == len(state.trials)
    settings = [tomllib.loads(job.settings) for job in jobs]
    return [(own["optim"]["lr"], own["seed"]) for own in settings]


def test_a_grid_grows_by_values_and_seeds_and_repeats_only_what_failed(tmp_path):
    run_grid(tmp_path, "1,2", seeds=1, final_score=lambda settings: None if settings["optim"]["lr"] == 2 else 5)
    first, second = stored_trials(tmp_path)
    assert (first["status"], first["score"]) == ("finished", 5)
    assert first["curve"] == [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5]
    assert (second["status"], second["score"], second["error"]) == ("failed", None, "it broke")

    assert run_grid(tmp_path, "3,1,2", seeds=2) == [(3, 0), (3, 1), (1, 1), (2, 0), (2, 1)]
    trials = stored_trials(tmp_path)
    assert [trial["point"] for trial in trials] == [0, 1, 2, 2, 0, 1]
    assert {(trial["status"], trial["error"]) for trial in trials} == {("finished", None)}


def test_a_grid_of_ten_million_trials_makes_few_of_them_before_the_first_starts(tmp_path):
    points = [{"optim.lr": index} for index in range(10_000)]
    with SweepState.opened(tmp_path, "grid", {}, read_space(["optim.lr=0..9999"], {}), seeds=1000) as state:
        grid = Grid(state, points, range(1000))
        first = grid.ask().trial
    assert grid.total == 10_000_000
    assert (first.name, first.settings, first.seed) == ("000", {"optim.lr": 0}, 0)
    assert len(state.trials) <= 2000


def test_a_record_that_is_slow_to_save_is_saved_seldom_and_whole_at_the_end(tmp_path, monkeypatch):
    class Clock:
        """Each reading takes a tenth of a second, and so does each save."""

        now = 0.0

        def monotonic(self):
            self.now += 0.1
            return self.now

    saves = []
    save = SweepState.save
    monkeypatch.setattr(state_module, "time", Clock())
    monkeypatch.setattr(SweepState, "save", lambda state: saves.append(save(state)))
    run_grid(tmp_path, "1", seeds=200, final_score=lambda _: None, capacity=1)
    assert 2 < len(saves) < 10
    assert [trial["status"] for trial in stored_trials(tmp_path)] == ["failed"] * 200
