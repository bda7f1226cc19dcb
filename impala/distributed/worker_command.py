"""The command that starts a rank. It has a module of its own so that Ray's tasks can use it without importing torch."""

from impala.wire.address import Address


def worker_command(leader: Address, rank: int, gpu: int = 0) -> list[str]:
    """Return the arguments for `Child`. `gpu` counts among the GPUs that the child can see."""
    return ["impala.distributed.worker", f"--leader={leader}", f"--rank={rank}", f"--gpu={gpu}"]
