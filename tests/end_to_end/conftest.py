import contextlib

import psutil
import pytest

from tests.end_to_end.harness import SHORT, Command, Run, free_port


@pytest.fixture
def python(tmp_path):
    """Start Python with these arguments. Whatever is left at the end of the test is killed, and its log is shown."""
    started = []

    def start(*arguments, afresh=False, **env):
        env.setdefault("XDG_CONFIG_HOME", str(tmp_path / "config home"))  # Where the user's own token is kept.
        log = tmp_path / f"command-{len(started)}.log"
        command = Command(arguments, log, tmp_path, env, afresh)
        started.append(command)
        return command

    yield start
    for command in started:
        _kill(command)
        print(f"--- {' '.join(command.args)}\n{command.log[-4000:]}")


def _kill(command):
    with contextlib.suppress(psutil.Error):
        for process in (*command.children(recursive=True), command):
            with contextlib.suppress(psutil.Error):
                process.kill()
        command.wait()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "my run é")


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def train(python, run):
    def start(*flags, **env):
        return python("-m", "impala", "train", "--run", run.path, "--frames", "1B", *flags, **env)

    return start


@pytest.fixture
def learner(python, run, address):
    def start(*flags, **env):
        usual = ["--run", run.path, "--listen", address, "--frames", "1B", *SHORT]
        return python("-m", "impala", "learner", *usual, *flags, **env)

    return start


@pytest.fixture
def actor(python, address):
    def start(name, *flags, **env):
        return python("-m", "impala", "actor", "--connect", address, "--name", name, *flags, **env)

    return start
