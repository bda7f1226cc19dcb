"""The process in which an evaluation runs beside a learner. It writes the result to a file, as JSON."""

import argparse
import os
import sys
from pathlib import Path

from impala.system.startup import importing

with importing():
    import torch

    from impala.checkpoints.format import read_checkpoint
    from impala.config.secrets import inherited_secrets, with_secrets
    from impala.evaluation.play import EvalRequest, evaluate
    from impala.system.text import one_line


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--request", type=EvalRequest.model_validate_json, required=True)
    parser.add_argument("--result", type=Path, required=True)
    parser.add_argument("--error", type=Path, required=True)
    options = parser.parse_args()

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # An env that draws with pygame would look for a display.
    torch.set_num_threads(1)
    try:
        checkpoint = read_checkpoint(options.checkpoint)
        checkpoint = checkpoint._replace(config=with_secrets(checkpoint.config, inherited_secrets()))
        result = evaluate(checkpoint, options.request)
    except Exception as error:
        options.error.write_text(one_line(f"{type(error).__name__}: {error}"), "utf-8")
        return 1
    options.result.write_text(result.model_dump_json(), "utf-8")
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # Python would wait for any thread that an env has left running.
