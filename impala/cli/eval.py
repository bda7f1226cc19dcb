"""`impala eval`."""

import argparse
import os

import torch

from impala.checkpoints.format import Checkpoint, load_checkpoint
from impala.checkpoints.opponents import find_pool
from impala.checkpoints.trust import Consent
from impala.cli.arguments import (
    add_checkpoint_argument,
    add_env_arg_option,
    add_trust_option,
    read_env_args,
    whole_number,
)
from impala.cli.tables import print_human, print_tasks
from impala.config.defaults import Layer, merge
from impala.config.layers import validate
from impala.config.schema import Config, EvalConfig
from impala.config.units import format_score
from impala.envs import factory
from impala.envs.isolation import output_to_stderr
from impala.envs.multitask import task_names
from impala.errors import UsageError
from impala.evaluation.play import EvalRequest, evaluate
from impala.policy.load import find_task, needs_task, with_env_args
from impala.stats import Evaluation, Tally
from impala.system.plugins import require
from impala.system.processes import interrupt, on_stop_signals
from impala.system.text import one_line, user_path

_GAMES = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = EvalConfig()
    add_checkpoint_argument(parser)
    parser.add_argument("--best", action="store_true", help="Take the run's best checkpoint, not its last.")
    parser.add_argument("--env", metavar="ID", help="Play only this env, which may be any with the same spaces.")
    add_env_arg_option(parser)
    parser.add_argument(
        "--against",
        metavar="random|RUN|module:name",
        help="Play a PettingZoo game against this opponent, and take the seats in turn.",
    )
    parser.add_argument(
        "--episodes",
        type=whole_number(1),
        metavar="N",
        help=f"Default: {defaults.episodes}, or {_GAMES} against an opponent, or 1 with --video or --render. "
        "Sub-envs each play equally many.",
    )
    parser.add_argument("--greedy", action="store_true", help="Take the best action rather than draw one.")
    parser.add_argument(
        "--max-steps",
        type=whole_number(1),
        default=defaults.max_steps,
        metavar="N",
        help="Cut an episode short here. Default: %(default)s.",
    )
    parser.add_argument("--video", type=user_path, metavar="FILE.mp4", help="Record the episodes.")
    parser.add_argument("--render", action="store_true", help="Show the episodes in a window.")
    parser.add_argument("--seed", type=whole_number(0), default=0, metavar="N", help="Default: 0.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_trust_option(parser)


def run(options: argparse.Namespace) -> None:
    if not options.render:
        # Envs that draw with pygame would look for a display.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    torch.set_num_threads(1)
    with output_to_stderr():
        result = _evaluate(options)
    if options.json:
        print(result.model_dump_json(exclude_none=True))
    else:
        _print_result(result, options.max_steps)


def _evaluate(options: argparse.Namespace) -> Evaluation:
    is_watched = options.video is not None or options.render
    if is_watched:
        require("video", "av", "pygame")
    if options.env and len(task_names(options.env)) > 1:
        raise UsageError("--env takes one env here; without it, all of the run's tasks are played")

    env_args = read_env_args(options.env_arg)
    named: Layer = {"env_args": env_args}
    if options.env:
        named["env"] = options.env
    if options.against is not None:
        named["opponent"] = _check_against(options.against)
    checkpoint = load_checkpoint(options.run, best=options.best, trust=options.trust, named=named)

    with on_stop_signals(interrupt):
        config, tasks = _choose_envs(checkpoint, options.env, env_args)
        config = config.model_copy(update={"opponent": named.get("opponent", config.opponent)})
        checkpoint = _fitted(checkpoint, config, tasks)
        if options.against is not None:
            pool = find_pool(config, checkpoint.spec, None, Consent(options.trust, named))
            checkpoint = checkpoint._replace(state=checkpoint.state._replace(pool=pool))
        usual_episodes = EvalConfig().episodes if config.opponent == "none" else _GAMES
        request = EvalRequest(
            episodes=options.episodes or (1 if is_watched else usual_episodes),
            greedy=options.greedy,
            max_steps=options.max_steps,
            seed=options.seed,
            video=options.video,
            window=options.render,
            tasks=tasks,
        )
        result = evaluate(checkpoint, request)
    if result.tasks and len(result.tasks) == 1:
        (only_task,) = result.tasks.values()
        return only_task.model_copy(update={"human": None})
    return result


def _check_against(against: str) -> str:
    """Return the opponent in its usual spelling."""
    opponent = validate(Config, {"opponent": against}).opponent
    if opponent in ("none", "pool", "self"):
        raise UsageError(f"--against takes random, a run or module:name, and not {opponent}; a run can play itself")
    return opponent


def _choose_envs(checkpoint: Checkpoint, env: str | None, env_args: Layer) -> tuple[Config, list[int]]:
    """Return the config to build envs from, and which of its tasks to play."""
    trained = checkpoint.config
    if not env:
        return with_env_args(trained, env_args), list(range(len(task_names(trained.env))))
    task = find_task(trained, env)
    if task is not None:
        return with_env_args(trained, env_args), [task]
    if needs_task(checkpoint):
        raise UsageError(f"this policy has statistics only for {trained.env}; to train it on {env}, use --init-from")
    # The stored arguments and info keys belong to the env of training, so another env does not get them.
    _, implied_settings = factory.identify(env.strip())
    settings = merge(trained.model_dump(), implied_settings) | {"env_args": env_args, "log_info": []}
    return validate(Config, settings), [0]


def _fitted(checkpoint: Checkpoint, config: Config, tasks: list[int]) -> Checkpoint:
    """Check that the envs have the policy's spaces, and take on their masks and their numbers of agents."""
    specs = [factory.spec_for(config, checkpoint.spec, task) for task in tasks]
    spec = specs[0].model_copy(update={"masked": any(spec.masked for spec in specs)})
    if config.opponent != "none" and len(spec.agents) < 2:
        raise UsageError(f"an opponent needs a PettingZoo env with several agents, and {config.env} is not one")
    return checkpoint._replace(config=config, spec=spec)


def _print_result(result: Evaluation, max_steps: int) -> None:
    episodes = len(result.scores)
    if result.tasks:
        rows = {name: (format_score(task.stderr, 3), task.mean, task.human) for name, task in result.tasks.items()}
        print_tasks(rows, "±")
        print_human(result.human_median, result.human_capped_mean)
        episodes //= len(result.tasks)

    score = f"{format_score(result.mean, 5)} ± {format_score(result.stderr, 3)}"
    line = f"score {score} over {episodes} {'episode' if episodes == 1 else 'episodes'}"
    if result.tasks:
        line += " of each task"
    if result.success_rate is not None:
        line += f"; success rate {result.success_rate:.1%}"
    if result.capped:
        line += f"; {result.capped} cut short at {max_steps} steps"
    print(line)
    if result.win_rate_interval is not None:
        low, high = result.win_rate_interval
        print(f"{_tally(result)}; win rate {result.win_rate:.1%}, with a 95% interval of {low:.1%} to {high:.1%}")
    for agent, tally in (result.seats or {}).items():
        print(f"  as {one_line(agent)}: {_tally(tally)}")


def _tally(games: Evaluation | Tally) -> str:
    return f"{games.wins} won, {games.draws} drawn, {games.losses} lost"
