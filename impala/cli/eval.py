"""`impala eval`."""

import argparse
import contextlib
import os

import torch

from impala.checkpoints.format import best_checkpoint, find_checkpoint
from impala.cli.arguments import add_checkpoint_argument, add_env_arg_option, read_env_args, whole_number
from impala.cli.tables import print_human, print_tasks
from impala.config.defaults import Layer, merge
from impala.config.layers import validate
from impala.config.schema import Config, EvalConfig
from impala.envs import factory as envs
from impala.envs.isolation import isolated, output_to_stderr
from impala.envs.multitask import Tasks, task_names
from impala.errors import UsageError
from impala.evaluation.play import evaluate, over_tasks
from impala.evaluation.video import Show, check_can_film, frames_a_second, video_file, window
from impala.policy.load import Policy, find_task
from impala.stats import Evaluation
from impala.system.plugins import require
from impala.system.processes import interrupt, on_stop_signals
from impala.system.text import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = EvalConfig()
    add_checkpoint_argument(parser)
    parser.add_argument("--best", action="store_true", help="Take the run's best checkpoint, not its last.")
    parser.add_argument("--env", metavar="ID", help="Play only this env, which may be any with the same spaces.")
    add_env_arg_option(parser)
    episodes = f"Default: {usual.episodes}, or 1 with --video or --render."
    parser.add_argument("--episodes", type=whole_number(1), metavar="N", help=episodes)
    parser.add_argument("--greedy", action="store_true", help="Take the best action rather than draw one.")
    cap = "Cut an episode short here. Default: %(default)s."
    parser.add_argument("--max-steps", type=whole_number(1), default=usual.max_steps, metavar="N", help=cap)
    parser.add_argument("--video", type=user_path, metavar="FILE.mp4", help="Record the episodes.")
    parser.add_argument("--render", action="store_true", help="Show the episodes in a window.")
    parser.add_argument("--seed", type=whole_number(0), default=0, metavar="N", help="Default: 0.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> None:
    watched = options.video or options.render
    episodes = options.episodes or (1 if watched else EvalConfig().episodes)
    if not options.render:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Envs that draw with pygame would look for a display.
    torch.set_num_threads(1)
    with output_to_stderr(), contextlib.ExitStack() as stack:
        if watched:
            require("video", "av", "pygame")
        checkpoint = (best_checkpoint if options.best else find_checkpoint)(options.run)
        tasks, viewers, results = Tasks(checkpoint.config.env), list[Show](), dict[str, Evaluation]()
        chosen = [find_task(checkpoint.config, options.env) or 0] if options.env else range(len(tasks.names))
        stack.enter_context(on_stop_signals(interrupt))
        for task in chosen:
            policy = Policy(checkpoint, task)
            policy._config = _for_env(policy._config, options.env, read_env_args(options.env_arg))
            if watched:
                check_can_film(policy._config)
            with contextlib.ExitStack() as playing:
                playing.callback(envs.close, env := policy.make_env("rgb_array" if watched else None))
                if not results:
                    rate = frames_a_second(env)
                    viewers += [stack.enter_context(video_file(options.video, rate))] if options.video else []
                    viewers += [stack.enter_context(window(rate))] if options.render else []
                with isolated():
                    result = evaluate(policy, env, episodes, options.greedy, options.max_steps, options.seed, viewers)
            results[tasks.names[task]] = result
    result = over_tasks(tasks, results) if len(results) > 1 else result

    if options.json:
        print(result.model_dump_json(exclude_none=True))
        return
    if result.tasks:
        print_tasks({name: (f"{own.stderr:.3g}", own.mean, own.human) for name, own in result.tasks.items()}, "±")
        print_human(result.human_median, result.human_capped_mean)
    capped = f"; {result.capped} cut short at {options.max_steps} steps" if result.capped else ""
    played = f"{episodes} episode{'s' * (episodes > 1)}{' of each task' * bool(result.tasks)}"
    print(f"score {result.mean:.5g} ± {result.stderr:.3g} over {played}{capped}")


def _for_env(trained: Config, env: str | None, env_args: Layer) -> Config:
    """Arguments are laid over those of training, unless the env is another."""
    if env and len(task_names(env)) > 1:
        raise UsageError("--env takes one env here; with none, a run plays all of its own")
    implied = {} if env is None else envs.identify(env.strip())[1]
    if env is None or find_task(trained, env) is not None:
        return validate(Config, merge(trained.model_dump(), {"env_args": env_args}))
    return validate(Config, merge(trained.model_dump(), implied) | {"env_args": env_args, "log_info": []})
