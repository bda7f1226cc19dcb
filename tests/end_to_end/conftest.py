import contextlib

import psutil
import pytest

from tests.end_to_end.harness import SHORT, Command, Run, free_port


@pytest.fixture
def python(tmp_path):
    """Start Python with these arguments. Whatever is left at the end of the test is killed, and its log shown."""
    started = []

    def start(*arguments, afresh=False, **env):
        started.append(Command(arguments, tmp_path / f"command-{len(started)}.log", tmp_path, env, afresh))
        return started[-1]

    yield start
    for command in started:
        with contextlib.suppress(psutil.Error):
            for process in (*command.children(recursive=True), command):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            command.wait()
        print(f"--- {' '.join(command.args)}\n{command.log[-4000:]}")


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "my run é")


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def train(python, run):
    return lambda *flags, **env: python("-m", "impala", "train", "--run", run.path, "--frames", "1B", *flags, **env)


@pytest.fixture
def learner(python, run, address):
    usual = ["-m", "impala", "learner", "--run", run.path, "--listen", address, "--frames", "1B", *SHORT]
    return lambda *flags, **env: python(*usual, *flags, **env)


@pytest.fixture
def actor(python, address):
    usual = ["-m", "impala", "actor", "--connect", address]
    return lambda name, *flags, **env: python(*usual, "--name", name, *flags, **env)
