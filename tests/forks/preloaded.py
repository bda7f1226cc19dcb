"""What the process that commands are forked from does once, for them all."""

import gc
import importlib
import sys

if sys.platform == "linux":
    import setproctitle

    setproctitle.getproctitle()  # It finds the command line through the environment, which each fork replaces.

for name in (
    "impala.cli.actor",
    "impala.cli.eval",
    "impala.cli.learner",
    "impala.cli.sweep",
    "impala.cli.train",
    "torch.fx.experimental.symbolic_shapes",  # torch imports it, and sympy with it, at the first backward pass.
):
    importlib.import_module(name)

gc.freeze()  # Otherwise each fork would copy every page that its collector touches.
