"""`impala sweep`."""

import argparse
import contextlib
import logging
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from rich.table import Column, Table
from rich.text import Text

from impala.checkpoints.folder import RunFolder
from impala.cli.arguments import whole_number
from impala.cli.run_options import add_run_options, read_request
from impala.cli.tables import number, print_table
from impala.config.schema import Config
from impala.envs.isolation import output_to_stderr
from impala.errors import RunError, UsageError
from impala.launch.ray import Cluster
from impala.launch.ray.connect import connect
from impala.metrics.plot import draw, read_curves
from impala.sweep.runner import RayRunner, Runner
from impala.sweep.scheduler import describe, run_trials
from impala.sweep.search import Grid, Tpe
from impala.sweep.space import MAX_TRIALS, Axis, Settings, first_that_works, grid, read_axes
from impala.sweep.state import Book, Trial
from impala.system import machine
from impala.system.plugins import require
from impala.system.text import one_line

log = logging.getLogger(__name__)

_TPE_POINTS = 20
_PLOTTED = 8  # Points.
_FIXED_IN_A_RUN = "env", "algo", "curiosity", "frames", "model", "atari", "optim.name", "env_args", "env_wrapper"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    vary = "A setting with a list of values, or a range; repeats. The env's arguments are env_args.NAME."
    parser.add_argument("--vary", action="append", required=True, metavar="KEY=A,B|KEY=LOW..HIGH", help=vary)
    seeds = "Runs of each choice of settings, from --seed on. Default: 1."
    parser.add_argument("--seeds", type=whole_number(1, 1000), default=1, metavar="N", help=seeds)
    trials = f"Choices of settings for tpe ({_TPE_POINTS}). Otherwise, the most that ranges are divided to give."
    parser.add_argument("--trials", type=whole_number(1, MAX_TRIALS), metavar="N", help=trials)
    methods = ["grid", "tpe", "pbt"]
    parser.add_argument("--method", type=str.lower, choices=methods, default="grid", help="Default: grid.")
    parser.add_argument("--ray", metavar="ADDRESS", help="Run the trials on a Ray cluster: HOST:PORT, auto or local.")
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request, method = read_request(options), options.method
    if request.run is None or request.resume_from:
        raise UsageError("a sweep needs --run DIR, to keep its trials in, and takes no --resume-from")
    axes = read_axes(options.vary, request.settings)
    points = [] if method == "tpe" else grid(axes, options.trials)
    require("sweep", "matplotlib", *["optuna"] * (method == "tpe"), load=False)
    if method == "pbt":
        _check_population(axes, len(points) * options.seeds)
    address = "local" if options.ray is None and method == "pbt" else options.ray
    cluster = None if address is None else Cluster.find(address)

    with output_to_stderr(), contextlib.ExitStack() as stack:
        config = first_that_works(request.settings, axes, request.device)
        seeds = range(config.seed, config.seed + options.seeds)
        room = _join(cluster, stack) if cluster else machine.cores
        if method == "grid":  # It may grow.
            shape: dict[str, object] = {"--vary": sorted(axis.key for axis in axes)}
        else:
            shape = {"--vary": sorted(axes), "--seeds": options.seeds}
        book = stack.enter_context(Book.opened(request.run, method, request.settings, shape))
        if method == "pbt":
            _train_population(book, axes, points, seeds, config, request.device)
        else:
            count = options.trials or _TPE_POINTS
            search = Tpe(book, axes, seeds, count) if method == "tpe" else Grid(book, points, seeds)
            log.info("sweep  %d trials, %d at a time, in %s", search.total, room(), request.run)
            kind = RayRunner if cluster else Runner
            run_trials(book, search, lambda toml, folder: kind(toml, request.device, folder), room, config.frames)
    _report(book)


def _check_population(axes: list[Axis], size: int) -> None:
    require("ray", "ray", "pandas", "pyarrow", load=False)
    if fixed := [axis.key for axis in axes if {axis.key, axis.key.partition(".")[0]} & set(_FIXED_IN_A_RUN)]:
        raise UsageError(f"pbt copies weights between trials, so it cannot vary {fixed[0]}; use --method grid or tpe")
    if size < 2:
        raise UsageError("pbt needs at least two trials; give more values, or --seeds")


def _join(cluster: Cluster, stack: contextlib.ExitStack) -> Callable[[], int]:
    """Return a function that says how many trials can run at once."""
    os.environ |= dict.fromkeys(("TUNE_DISABLE_SIGINT_HANDLER", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"), "1")
    os.environ |= {"RAY_LOG_TO_DRIVER": "0", "RAY_CHDIR_TO_TRIAL_DIR": "0"}  # Each trial has a log of its own.
    connect(cluster.address, machine.cores(), cluster.code())
    import ray

    stack.callback(ray.shutdown)
    return lambda: max(1, int(ray.cluster_resources().get("CPU", 0)))


def _train_population(
    book: Book, axes: list[Axis], points: list[Settings], seeds: range, config: Config, device: str
) -> None:
    from impala.sweep.pbt import train_population

    for settings in [] if book.trials else points:
        for seed in seeds:
            book.point(settings, range(seed, seed + 1), is_new=True)
    train_population(book, axes, config.frames, device)


def _report(book: Book) -> None:
    """Rank the points by their mean over seeds. Those with a trial that was pruned or has failed come after."""

    def scores(point: list[Trial]) -> list[float]:
        return [trial.score for trial in point if trial.score is not None]

    def rank(point: list[Trial]) -> tuple[bool, float]:
        is_whole = all(trial.status in ("finished", "solved") for trial in point)
        return bool(scores(point)) and is_whole, fmean(scores(point) or [-math.inf])

    ranked = sorted(book.points(), key=rank, reverse=True)
    columns = (Column(heading, justify="right") for heading in ("rank", "score", "lowest", "highest"))
    table = Table(*columns, "settings", "trials", "status", box=None, pad_edge=False)
    for place, point in enumerate(ranked, 1):
        metrics = (number(of(scores(point)) if scores(point) else None, ".4g") for of in (fmean, min, max))
        names, states = " ".join(Path(t.run).name for t in point), ", ".join(dict.fromkeys(t.status for t in point))
        table.add_row(str(place), *metrics, Text(describe(point[0])), names, states)
    print_table(table)
    if not scores(ranked[0]):
        raise RunError(f"no trial has a score; their logs are in {book.folder / 'trials'}")

    winner = max((trial for trial in ranked[0] if trial.score is not None), key=lambda trial: trial.score or 0.0)
    runs = [Path(trial.run) for point in ranked[:_PLOTTED] for trial in point if trial.score is not None]
    with RunFolder(book.folder).writing():
        shutil.copy(RunFolder(Path(winner.run)).config, config := book.folder / "config.toml")
        draw(read_curves(runs, "frames"), "frames", picture := book.folder / "curves.png", "score")
    print(one_line(f"the best settings are in {config}, their best run in {winner.run}, and the curves in {picture}"))
