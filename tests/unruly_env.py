"""An env that does to its process what real ones do."""

import argparse
import atexit
import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch

from tests.toy_envs import Match

argparse.ArgumentParser().parse_args()


class Unruly(Match):
    def __init__(self, home, closing=0.0):
        super().__init__()
        os.chdir(home)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.set_default_dtype(torch.float64)
        np.seterr(all="raise")
        atexit.register(os.write, 1, b"goodbye\n")
        self.model = torch.nn.Linear(1, 1)
        self.closing = closing

    def reset(self, *, seed=None, options=None):
        assert Path("level.txt").exists()
        if seed is not None:
            os.write(1, b"from C\n")
            ctypes.CDLL(None).printf(b"buffered")
        return super().reset(seed=seed)

    def step(self, action):
        self.model(torch.ones(1)).sum().backward()
        return super().step(action)

    def close(self):
        time.sleep(self.closing)
        with Path("closed").open("a") as file:
            file.write("x")
        raise OSError("the simulator has gone")
