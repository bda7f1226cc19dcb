"""`impala push`."""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import torch

from impala.checkpoints import hub
from impala.checkpoints.format import Checkpoint, checkpoint_bytes, load_checkpoint
from impala.cli.arguments import (
    add_checkpoint_argument,
    add_env_arg_option,
    add_trust_option,
    read_env_args,
    whole_number,
)
from impala.config.schema import EvalConfig
from impala.envs.isolation import output_to_stderr
from impala.errors import UsageError
from impala.evaluation.play import EvalRequest, evaluate
from impala.evaluation.video import check_can_film
from impala.policy.card import model_card
from impala.policy.load import with_env_args
from impala.policy.public import public_checkpoint, withheld_arguments
from impala.system.plugins import require
from impala.system.processes import interrupt, on_stop_signals
from impala.system.text import one_line

log = logging.getLogger(__name__)

_VIDEO_STEPS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_argument(parser)
    parser.add_argument("model", metavar="USER/NAME", help="The model on the Hub. It is created if it is missing.")
    parser.add_argument("--private", action="store_true", help="Make the model private. By default, anyone can see it.")
    parser.add_argument("--best", action="store_true", help="Take the run's best checkpoint, not its last.")
    parser.add_argument(
        "--episodes",
        type=whole_number(1),
        default=EvalConfig().episodes,
        metavar="N",
        help="Episodes to play for the score on the model card. Default: %(default)s.",
    )
    parser.add_argument("--greedy", action="store_true", help="Take the best action in them, rather than draw one.")
    add_env_arg_option(parser)
    add_trust_option(parser)


def run(options: argparse.Namespace) -> None:
    require("hub", "huggingface_hub", "av", "pygame", load=False)
    model = hub.parse_model(options.model)
    if model.revision:
        raise UsageError("a policy is uploaded to the model's main branch; leave out the @ and what follows it")
    hub.check_logged_in()

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Envs that draw with pygame would look for a display.
    torch.set_num_threads(1)
    with output_to_stderr(), on_stop_signals(interrupt):
        files = _make_files(options, model)
        page = hub.upload(model, files, options.private)
    print(one_line(f"uploaded {', '.join(files)} to {page}; use it as {model}"))


def _make_files(options: argparse.Namespace, model: hub.Model) -> dict[str, bytes]:
    env_args = read_env_args(options.env_arg)
    checkpoint = load_checkpoint(options.run, best=options.best, trust=options.trust, named={"env_args": env_args})
    checkpoint = checkpoint._replace(config=with_env_args(checkpoint.config, env_args))
    public = public_checkpoint(checkpoint)
    # What is played is what a user will download, so that the card's score can be repeated.
    checkpoint = public._replace(config=public.config.model_copy(update={"env_args": checkpoint.config.env_args}))
    for name in withheld_arguments(public.config):
        log.info("the env argument %r holds a secret, a path or an address, and is not uploaded", name)

    log.info("playing %d episodes for the model card", options.episodes)
    request = EvalRequest(episodes=options.episodes, greedy=options.greedy, max_steps=EvalConfig().max_steps, seed=0)
    result = evaluate(checkpoint, request)
    video = _film(checkpoint, request)
    card = model_card(model, public, result, options.greedy, has_video=video is not None)
    files = {hub.POLICY_FILE: checkpoint_bytes(public), hub.CARD_FILE: card.encode()}
    if video is not None:
        files[hub.VIDEO_FILE] = video
    return files


def _film(checkpoint: Checkpoint, request: EvalRequest) -> bytes | None:
    """Return an episode of the first task as MP4, or None if the env draws no pictures."""
    try:
        check_can_film(checkpoint.config, checkpoint.spec)
    except UsageError as error:
        log.warning("the model gets no video: %s", error)
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, hub.VIDEO_FILE)
        one_episode = {"episodes": 1, "max_steps": _VIDEO_STEPS, "video": path, "tasks": [0]}
        evaluate(checkpoint, request.model_copy(update=one_episode))
        return path.read_bytes()
