"""`impala export`."""

import argparse
import logging

from impala.checkpoints.format import load_checkpoint
from impala.cli.arguments import add_checkpoint_argument, add_trust_option
from impala.policy.export import export_onnx
from impala.policy.load import choose_task
from impala.system.plugins import require
from impala.system.text import printable, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_argument(parser)
    parser.add_argument("--best", action="store_true", help="Take the run's best checkpoint, not its last.")
    parser.add_argument("--onnx", type=user_path, required=True, metavar="FILE", help="The model to write.")
    parser.add_argument("--env", metavar="ID", help="Which of several tasks the model is for.")
    add_trust_option(parser)


def run(options: argparse.Namespace) -> None:
    require("onnx", "onnx", "onnxscript")
    # The exporter would list the operators of torchvision that it lacks.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    checkpoint = load_checkpoint(options.run, best=options.best, trust=options.trust)
    inputs = export_onnx(checkpoint, options.onnx, choose_task(checkpoint, options.env, "--env"))
    described = "; ".join(f"{name}: {form}" for name, form in inputs.items())
    print(printable(f"wrote {options.onnx}, which takes {described}"))
