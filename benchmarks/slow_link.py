"""Compares one Pong actor's frames/s on loopback and from another network namespace over a slow link.

    sudo .venv/bin/python benchmarks/slow_link.py

It needs root and iproute2. The two settings take turns, so that a machine whose speed drifts is fair to both.
"""

import contextlib
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lib.common import frame_rate, free_port, impala, make_parser, read_json, read_lines
from lib.relay import Relay

# The two ends of the link, from the range that is reserved for benchmarks.
NEAR = "198.18.47.1"
FAR = "198.18.47.2"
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
    """Train with one actor, which is started under `prefix` and connects to `address`."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        token = ["--token-file", f"{folder}/token"]
        with subprocess.Popen([*prefix, *impala("actor", "--connect", address, "--quiet", *token)]) as actor:
            learner = impala("learner", "--listen", f"127.0.0.1:{port}", "--run", run, *token, *flags)
            try:
                subprocess.run(learner, check=True, capture_output=True)
            finally:
                actor.terminate()
        summary = read_json(run / "summary.json")
        lines = read_lines(run / "metrics.jsonl")
    lines = [line for line in lines if line["seconds"] > WARM_UP and "lag" in line]
    rate = frame_rate(lines[0], lines[-1])
    mbits_a_frame = 8e-6 / summary["frames"]
    return {
        "frames/s": rate,
        "lag": statistics.fmean(line["lag"] for line in lines),
        "of its time idle": statistics.fmean(line["actor_wait"] for line in lines),
        "Mbit/s down": summary["bytes_sent"] * mbits_a_frame * rate,
        "Mbit/s up": summary["bytes_received"] * mbits_a_frame * rate,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mbits", type=float, default=20)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds, each way")
    parser.add_argument("--seconds", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    flags += ["--max-time", str(options.seconds)]
    port = free_port()

    ratios = []
    with namespace() as prefix, contextlib.closing(Relay(port, NEAR, options.mbits, options.delay)) as relay:
        for _ in range(options.rounds):
            local = measure(port, f"127.0.0.1:{port}", [], flags)
            remote = measure(port, relay.address, prefix, flags)
            for name, metrics in (("local", local), ("remote", remote)):
                print(f"{name:7}" + "  ".join(f"{value:8,.2f} {key}" for key, value in metrics.items()), flush=True)
            ratios.append(remote["frames/s"] / local["frames/s"])
    print(f"remote ÷ local: median {statistics.median(ratios):.0%}, from {min(ratios):.0%} to {max(ratios):.0%}")


if __name__ == "__main__":
    main()
