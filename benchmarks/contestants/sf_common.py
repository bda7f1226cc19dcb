"""What the two Sample Factory contestants share."""

import argparse


def base_settings(options: argparse.Namespace, mode: str, workers: str) -> dict[str, object]:
    return {
        "env": f"atari_{options.env.lower()}",
        "device": "cpu",
        "seed": options.seed,
        "train_dir": options.run,
        "serial_mode": mode == "serial",
        "async_rl": mode == "async",
        "num_workers": workers,
        "set_workers_cpu_affinity": False,
    }
