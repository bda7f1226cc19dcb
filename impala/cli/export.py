"""`impala export`."""

import argparse
import logging

from impala.cli.arguments import add_checkpoint_argument
from impala.policy.export import export_onnx
from impala.policy.load import load_policy
from impala.system.plugins import require
from impala.system.text import printable, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_argument(parser)
    parser.add_argument("--onnx", type=user_path, required=True, metavar="FILE", help="The model to write.")


def run(options: argparse.Namespace) -> None:
    require("onnx", "onnx", "onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the operators of torchvision that it lacks.
    inputs = export_onnx(load_policy(options.run), options.onnx)
    takes = "; ".join(f"{key}: {form}" for key, form in inputs.items())
    print(printable(f"wrote {options.onnx}, which takes {takes}"))
