"""Compares one Pong actor's frames/s on loopback and from another network namespace over a slow link.

    sudo .venv/bin/python benchmarks/slow_link.py

It needs root and iproute2. The two settings take turns, so that a machine whose speed drifts is fair to both.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relay import Relay

NEAR, FAR = "198.18.47.1", "198.18.47.2"  # From the range that is reserved for benchmarks.
WARM_UP = 14  # Seconds.


@contextlib.contextmanager
def namespace() -> Iterator[list[str]]:
    """Yield the prefix that runs a command in a new network namespace, from which only this one can be reached."""
    name = f"impala{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for command in (
            f"link add {name} type veth peer name eth0 netns {name}",
            f"address add {NEAR}/30 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {FAR}/30 dev eth0",
            f"-n {name} link set eth0 up",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        yield ["ip", "netns", "exec", name]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def measure(port: int, address: str, prefix: list[str], flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        impala, token = [sys.executable, "-m", "impala"], ["--token-file", f"{folder}/token"]
        with subprocess.Popen([*prefix, *impala, "actor", "--connect", address, "--quiet", *token]) as actor:
            learner = [*impala, "learner", "--listen", f"127.0.0.1:{port}", "--run", f"{folder}/run", *token, *flags]
            try:
                subprocess.run(learner, check=True, capture_output=True)
            finally:
                actor.terminate()
        summary = json.loads(Path(folder, "run/summary.json").read_text())
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if line["seconds"] > WARM_UP and "lag" in line]
    rate = (lines[-1]["frames"] - lines[0]["frames"]) / (lines[-1]["seconds"] - lines[0]["seconds"])
    mbits_a_frame = 8e-6 / summary["frames"]
    return {
        "frames/s": rate,
        "lag": statistics.fmean(line["lag"] for line in lines),
        "of its time idle": statistics.fmean(line["actor_wait"] for line in lines),
        "Mbit/s down": summary["bytes_sent"] * mbits_a_frame * rate,
        "Mbit/s up": summary["bytes_received"] * mbits_a_frame * rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mbits", type=float, default=20)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds, each way")
    parser.add_argument("--seconds", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    flags += ["--max-time", str(options.seconds)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    ratios = []
    with namespace() as prefix, contextlib.closing(Relay(port, NEAR, options.mbits, options.delay)) as relay:
        for _ in range(options.rounds):
            local, remote = measure(port, f"127.0.0.1:{port}", [], flags), measure(port, relay.address, prefix, flags)
            for name, metrics in (("local", local), ("remote", remote)):
                print(f"{name:7}" + "  ".join(f"{value:8,.2f} {key}" for key, value in metrics.items()), flush=True)
            ratios.append(remote["frames/s"] / local["frames/s"])
    print(f"remote ÷ local: median {statistics.median(ratios):.0%}, from {min(ratios):.0%} to {max(ratios):.0%}")


if __name__ == "__main__":
    main()
