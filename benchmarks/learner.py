"""How many frames a second a learner takes, when actors are no limit.

    python benchmarks/learner.py                                # each torso, on the GPU if there is one
    python benchmarks/learner.py --preset gpu --torsos none     # receiving and decoding alone

Recorded unrolls arrive over loopback, encrypted, and go through the real socket, decoding, buffer, update and logs.
The weights go back. The torso `none` leaves out the update, and sends the weights of `shallow`. It takes the options
of `impala train`.
"""

import math

import torch
from lib.common import make_parser, print_head, print_row
from lib.simulated import Measured, Swarm, measure, recorded_unrolls

from impala.build.resolve import resolve
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.launch.session import Request
from impala.system import machine


def describe_device(request: Request) -> str:
    if resolve(request.settings, request.device).device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"{machine.cpu_name()}, with {machine.learner_threads()} of {machine.cores()} cores for updates"


def measure_torso(request: Request, torso: str, seconds: float, warm_up: float) -> Measured:
    pace = None
    if torso == "none":
        pace = math.inf
    else:
        request = request._replace(settings=merge(request.settings, {"model": {"torso": torso}}))
    with recorded_unrolls(request) as recording:
        return measure(request, recording, Swarm(), seconds, warm_up, pace)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--torsos", nargs="+", default=["none", "shallow", "nature", "small", "deep"])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--warm-up", type=float, default=4)
    add_run_options(parser)
    options = parser.parse_args()
    request = read_request(options)
    print(describe_device(request), end="\n\n")
    print_head("Torso", "Frames/s", "The learner waits")
    for torso in options.torsos:
        result = measure_torso(request, torso, options.seconds, options.warm_up)
        print_row(torso, f"{result.rate:,.0f}", f"{result.mean('learner_wait'):.0%}")


if __name__ == "__main__":
    main()
