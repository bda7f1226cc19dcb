"""`impala sweep`."""

import argparse
import contextlib
import logging
import os
from functools import partial

import torch
from rich.table import Column, Table
from rich.text import Text

from impala.cli.arguments import whole_number
from impala.cli.run_options import add_run_options, read_request
from impala.cli.tables import interval_text, print_table, score_text
from impala.compare.estimates import few_seeds_caution, iqm, iqm_interval
from impala.config.schema import Config
from impala.envs.isolation import output_to_stderr
from impala.errors import UsageError
from impala.launch.ray import Cluster
from impala.launch.ray.connect import connect
from impala.sweep.grid import Grid
from impala.sweep.job import needs_gpu
from impala.sweep.pbt import Population, check_population
from impala.sweep.ranking import Ranking, best_trial, describe_settings, find_env_keys, rank, scores_of, without_env
from impala.sweep.report import write_results
from impala.sweep.runner import LocalRunner
from impala.sweep.scheduler import Placement, Scheduler, TrialOptions
from impala.sweep.space import MAX_POINTS, Dimension, Settings, first_valid_config, grid_points, read_space
from impala.sweep.state import SweepState
from impala.sweep.strategy import Strategy
from impala.system import machine
from impala.system.plugins import require
from impala.system.text import one_line

log = logging.getLogger(__name__)

_TPE_POINTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="KEY=A,B|KEY=LOW..HIGH",
        help="A setting with a list of values, or a range; repeats. The env's arguments are env_args.NAME.",
    )
    parser.add_argument(
        "--seeds",
        type=whole_number(1, 1000),
        default=1,
        metavar="N",
        help="Runs of each choice of settings, from --seed on. Default: 1.",
    )
    parser.add_argument(
        "--trials",
        type=whole_number(1, MAX_POINTS),
        metavar="N",
        help=f"Choices of settings for tpe ({_TPE_POINTS}). Otherwise, the most that ranges are divided to give.",
    )
    parser.add_argument(
        "--method", type=str.lower, choices=["grid", "tpe", "pbt"], default="grid", help="Default: grid."
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="Run the trials on a Ray cluster: HOST:PORT, auto or local.")
    add_run_options(parser)


def run(options: argparse.Namespace) -> None:
    request = read_request(options)
    if request.run is None or request.resume_from:
        raise UsageError("a sweep needs --run DIR, to keep its trials in, and takes no --resume-from")
    method = options.method
    space = read_space(options.vary, request.settings)
    points = [] if method == "tpe" else grid_points(space, options.trials)
    env_keys = find_env_keys(space, draws_from_ranges=method == "tpe")
    require("sweep", "matplotlib", "scipy", load=False)
    if method == "tpe":
        require("sweep", "optuna", load=False)
    if method == "pbt":
        check_population(space, len(points) * options.seeds)
    cluster = None if options.ray is None else Cluster.find(options.ray)

    with output_to_stderr(), contextlib.ExitStack() as stack:
        config = first_valid_config(request.settings, space, request.device, request.run)
        placement = _placement(cluster, request.device, stack)
        state = stack.enter_context(SweepState.opened(request.run, method, request.settings, space, options.seeds))
        strategy = _make_strategy(options, state, space, points, env_keys, config)
        log.info("sweep  %d trials, %d at a time, in %s", strategy.total, placement.capacity(), request.run)
        Scheduler(state, strategy, placement, TrialOptions(config, request.device, request.trust)).run()

    rankings = rank(state.points(), env_keys)
    are_independent = method != "pbt"  # A population's members copy each other's weights.
    for ranking in rankings:
        _print_ranking(ranking, are_independent)
    caution = few_seeds_caution(options.seeds)
    if caution and are_independent:
        print(caution)
    results = write_results(state.folder, rankings)
    which = "the best settings" if len(rankings) == 1 else "the settings with the best mean rank"
    print(one_line(f"{which} are in {results.config}, their best run in {results.best_run}"), end="")
    print(one_line(f", and the curves in {results.curves}"))


def _make_strategy(
    options: argparse.Namespace,
    state: SweepState,
    space: list[Dimension],
    points: list[Settings],
    env_keys: list[str],
    config: Config,
) -> Strategy:
    seeds = range(config.seed, config.seed + options.seeds)
    if options.method == "grid":
        return Grid(state, points, seeds)
    if options.method == "pbt":
        return Population(state, space, points, seeds, config.frames)
    from impala.sweep.tpe import Tpe  # Only here, because it imports Optuna.

    return Tpe(state, space, env_keys, seeds, options.trials or _TPE_POINTS)


def _placement(cluster: Cluster | None, device: str, stack: contextlib.ExitStack) -> Placement:
    if cluster is None:
        return Placement(LocalRunner, machine.cores)

    os.environ["RAY_LOG_TO_DRIVER"] = "0"  # Each trial has a log of its own.
    gpus = torch.cuda.device_count() if needs_gpu(device) else 0  # For a private cluster.
    connect(cluster.address, machine.cores(), cluster.code(), gpus)
    import ray

    from impala.sweep.ray_runner import RayRunner, check_cluster, cluster_capacity

    stack.callback(ray.shutdown)
    check_cluster(device)
    return Placement(partial(RayRunner, device), partial(cluster_capacity, device))


def _print_ranking(ranking: Ranking, has_intervals: bool) -> None:
    numbers = [Column(heading, justify="right", no_wrap=True) for heading in ("rank", "IQM", "95% interval")]
    table = Table(*numbers, "settings", "trials", "status", box=None, pad_edge=False)
    for place, point in enumerate(ranking.points, 1):
        scores = scores_of(point)
        score = iqm([scores]) if scores else None
        interval = iqm_interval([sorted(scores)]) if scores and has_intervals else None
        settings = describe_settings(without_env(point[0].settings, ranking.env))
        names = " ".join(trial.name for trial in point)
        statuses = ", ".join(dict.fromkeys(trial.status for trial in point))
        table.add_row(str(place), score_text(score), interval_text(interval), Text(settings), names, statuses)

    if not ranking.env:
        print_table(table)
        return
    print(describe_settings(ranking.env))
    print_table(table)
    if scores_of(ranking.points[0]):
        print(one_line(f"the best run on this env is {best_trial(ranking.points[0]).run}"))
    print()
