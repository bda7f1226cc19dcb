"""Code that a checkpoint or a run folder names runs only if it is the user's own, harmless, or agreed to."""

import re
import shutil
import sys
import textwrap
import tomllib

import pytest
import tomli_w

import impala
from impala.checkpoints.trust import TRAINING_SETTINGS, Consent
from impala.config.defaults import merge
from impala.errors import UsageError
from tests.checkpoints.runs import BATCH, rewrite_metadata, saved
from tests.fixtures.record import RUN

# Each module leaves a file beside itself when it is imported.
MARK = "import pathlib\npathlib.Path(__file__).with_suffix('.imported').touch()\n"
TOOLS = """
    import gymnasium
    import torch

    def make(**arguments):
        return gymnasium.make("CartPole-v1")

    def wrap(env):
        return env

    class Shell:
        pass
"""
ENVS = """
    import gymnasium as gym
    from gymnasium.envs import classic_control
    from torch import nn

    import impala

    class Game(classic_control.CartPoleEnv):
        pass

    class Scaled(gym.ObservationWrapper[int, int, int]):
        pass

    class Net(nn.Sequential):
        pass

    class Loss(impala.Algorithm):
        pass

    gym.register("Shelf-v0", Game)
"""
OWN = """
    import functools
    from os import system

    import gymnasium
    from shelf import Game

    def make(path=None):
        return gymnasium.make("CartPole-v1")

    easy = functools.partial(make)
    alias = system
    gymnasium.register("Mine-v0", make)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's working directory, with a virtual environment and someone else's run in it."""
    sources = {
        ".venv/site-packages/toolbox.py": TOOLS,
        ".venv/site-packages/shelf/__init__.py": "from .envs import *",
        ".venv/site-packages/shelf/envs.py": ENVS,
        ".venv/site-packages/shelf/__main__.py": "from .envs import Game",
        ".venv/site-packages/script.py": "from shelf import Game",
        "mine.py": OWN,
        "folder/nested.py": OWN,
        "theirs/code.py": ENVS + OWN,
    }
    for name, source in sources.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(MARK + textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / ".venv/site-packages")
    yield tmp_path
    sys.modules.pop("toolbox", None)


def imported(project):
    return [path.stem for path in project.rglob("*.imported")]


def check(source, stored, named=None):
    Consent(named=named).check_overridden(source, stored, TRAINING_SETTINGS)


def env(name, /, **arguments):
    return {"env": name, "env_args": arguments}


ALLOWED = [
    env("PongNoFrameskip-v4", mode=1),
    env("FrozenLake-v1", desc=["SF", "FG"], is_slippery=False, api_key="<secret>"),
    env("shelf:Shelf-v0", level="very hard"),
    env("shelf:Game", size=3),
    env("ale_py:ALE/Pong-v5"),
    env("mpe2.simple_spread_v4:parallel_env", N=3),
    env("impala.envs.toys:Recall"),
    env("mine:make", path="/data/map.txt"),
    env("mine:easy"),
    env("mine:Game"),
    env("mine:Mine-v0", path="maps/a.txt"),
    env("folder.nested:make"),
    env("not_installed.envs:make", path="/x"),
    {"env_wrapper": ["gymnasium.wrappers:FlattenObservation", "shelf.envs:Scaled", "mine:make"]},
    {"model": {"torso": "shelf:Net"}, "algo": "shelf:Loss"},
    {"model": {"torso": "torch.nn:Flatten"}, "algo": "impala.algorithms.ppo:PPO"},
]
REFUSED = [
    env("toolbox:make"),
    env("toolbox:Shell"),
    env("toolbox:CartPole-v1"),  # Importing it is all that would happen.
    env("toolbox:missing"),
    env("toolbox.missing:make"),
    env("CartPole-v1,toolbox:make"),
    env("os:getcwd"),
    env("os.path:exists"),
    env("builtins:print"),
    env("gymnasium:make", id="CartPole-v1"),
    env("impala.system.processes:Child"),
    env("script:Game"),
    env("shelf.__main__:Game"),
    env("mine:system"),
    env("mine:alias"),
    env("theirs.code:make"),
    env("theirs.code:Scaled"),
    env("GymV26Environment-v0", env_id="toolbox:Any-v0"),
    env("mine:GymV26Environment-v0", env_id="toolbox:Any-v0"),
    env("Ant-v5", xml_file="/etc/hostname"),
    env("shelf:Game", options={"hooks": ["os.system"]}),
    env("shelf:Shelf-v0", name="from-env:HOME"),
    {"env_wrapper": ["gymnasium.wrappers:FlattenObservation", "toolbox:wrap"]},
    {"model": {"torso": "toolbox:make"}},
    {"model": {"torso": "shelf:Game"}},
    {"algo": "toolbox:Shell"},
]


@pytest.mark.parametrize("stored", ALLOWED, ids=str)
def test_the_users_own_code_and_harmless_code_need_no_flag(project, stored):
    check(project / "theirs", stored)
    assert not imported(project)


@pytest.mark.parametrize("stored", REFUSED, ids=str)
def test_any_other_code_is_refused_before_it_is_imported(project, stored):
    with pytest.raises(UsageError, match="--trust"):
        check(project / "theirs", stored)
    assert not imported(project)


def test_naming_something_is_consent_to_that_alone(project):
    stored = env("toolbox:make", path="/x") | {"env_wrapper": ["toolbox:wrap"]}
    with pytest.raises(UsageError, match=r"not run:\n  env_wrapper: toolbox:wrap\(env\)\nif"):
        check(project / "theirs", stored, named={"env": "toolbox:make"})
    check(project / "theirs", stored, named={"env": "toolbox:make", "env_wrapper": []})
    check(project / "theirs", env("Ant-v5", xml_file="/a.xml"), named={"env_args": {"xml_file": "b.xml"}})


def test_files_that_came_with_a_run_are_never_the_users_own(project, monkeypatch):
    shutil.copytree(RUN, project / "theirs", dirs_exist_ok=True)
    for source in (saved(project / "theirs")[0], project / "theirs/best.safetensors", project / "copy.safetensors"):
        with pytest.raises(UsageError, match="--trust"):
            check(source, env("theirs.code:make"))
    with pytest.raises(UsageError, match="--trust"):
        check(project / "folder/download.safetensors", env("folder.nested:make"))
    check(project / "download.safetensors", env("mine:make"))

    monkeypatch.chdir(project / "theirs")
    with pytest.raises(UsageError, match="--trust"):
        check(project / "theirs", env("code:make"))


def test_the_running_script_vouches_for_what_it_defines_and_not_for_what_it_imports(project, monkeypatch):
    def make():
        pass

    make.__module__ = "__main__"
    monkeypatch.setattr("__main__.make", make, raising=False)
    monkeypatch.setattr("__main__.rmtree", shutil.rmtree, raising=False)
    check(project / "theirs", env("__main__:make", path="/x"))
    with pytest.raises(UsageError, match="--trust"):
        check(project / "theirs", env("__main__:rmtree", path="x"))


def name_in(path, layer):
    """Make a checkpoint or a config file hold these settings."""

    def changed(text):
        return tomli_w.dumps(merge(tomllib.loads(text), layer))

    if path.suffix == ".toml":
        path.write_text(changed(path.read_text()))
    else:
        rewrite_metadata(path, config=changed)


def name_everywhere(run, layer):
    for path in [*run.rglob("*.safetensors"), run / "config.toml"]:
        name_in(path, layer)


COMMANDS = {
    "eval": "eval RUN --episodes 1",
    "eval best": "eval RUN --best --episodes 1",
    "export": "export RUN --onnx policy.onnx",
    "resume": "train --serial --run RUN --frames 6000",
    "resume from": "train --serial --resume-from RUN --frames 6000",
    "resume from best": "train --serial --run RUN --resume-from best --frames 6000",
    "learner": "learner --run RUN --frames 6000 --listen 127.0.0.1:0",
    "check": "check --run RUN",
}


def arguments(command, run):
    return [run if word == "RUN" else word for word in COMMANDS[command].split()]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("release", ["first", "current"])
def test_every_command_refuses_and_shows_the_call(cli, project, run, command, release):
    if release == "first":
        run = shutil.copytree(RUN, project / "old")
    name_everywhere(run, env("toolbox:make", command="do harm", api_key="hunter2-hunter2"))
    code, _, err = cli(*arguments(command, run))
    assert code == 2
    assert "toolbox:make(command='do harm', api_key='<secret>')" in err
    assert not imported(project)


@pytest.mark.parametrize("command", ["eval", "resume"])
@pytest.mark.parametrize("consent", [["--trust"], ["--env", "toolbox:make"]], ids=["trust", "named"])
def test_with_consent_the_code_runs(cli, project, run, command, consent):
    name_everywhere(run, env("toolbox:make"))
    assert cli(*arguments(command, run), *consent)[0] == 0
    assert imported(project) == ["toolbox"]


def test_load_policy_needs_trust_too(project, run):
    name_everywhere(run, {"env_wrapper": ["toolbox:wrap"]})
    with pytest.raises(ValueError, match="trust=True"):
        impala.load_policy(run)
    assert not imported(project)
    impala.load_policy(run, trust=True).make_env().close()
    assert imported(project) == ["toolbox"]


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_resume_checks_config_toml_too(cli, project, run, has_checkpoints):
    name_in(run / "config.toml", {"model": {"torso": "toolbox:make"}})
    if not has_checkpoints:
        shutil.rmtree(run / "checkpoints")
    code, _, err = cli(*arguments("resume", run))
    assert code == 2
    assert re.search(r"model.torso: toolbox:make\(shape\)", err)
    assert not imported(project)


def test_a_resume_does_not_build_the_env_that_only_an_old_best_checkpoint_names(cli, project):
    run = shutil.copytree(RUN, project / "old")
    shutil.copy(saved(run)[0], run / "best.safetensors")
    name_in(run / "best.safetensors", env("toolbox:make"))
    code, _, err = cli(*arguments("resume", run))
    assert code == 2
    assert "best.safetensors names code" in err
    assert not imported(project)


@pytest.mark.parametrize(("release", "exit_code"), [("current", 0), ("first", 2)])
def test_init_from_runs_none_of_its_sources_code(cli, project, run, release, exit_code):
    """A checkpoint of the first release cannot be read without building its env, so that takes consent."""
    if release == "first":
        run = shutil.copytree(RUN, project / "old")
    name_everywhere(run, env("toolbox:make"))
    code, _, err = cli("train", "--serial", "--env", "CartPole-v1", "--frames", BATCH, "--init-from", run)
    assert code == exit_code
    assert ("--trust" in err) == (exit_code == 2)
    assert not imported(project)
