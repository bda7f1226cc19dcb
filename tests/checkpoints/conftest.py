from tests.checkpoints.runs import run  # noqa: F401
