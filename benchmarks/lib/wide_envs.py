"""Factories for the benchmarks' envs that have no Gymnasium id once their package is imported."""

import tempfile
from pathlib import Path


def minatar_breakout():
    return _minatar("breakout")


def minatar_space_invaders():
    return _minatar("space_invaders")


def fetch_reach(num_envs, seed):
    return _envpool("FetchReach-v4", num_envs, seed)


def starpilot(num_envs, seed):
    return _envpool("StarpilotEasy-v0", num_envs, seed)


def defend_the_center(num_envs, seed):
    """One colour frame of 64×64, and one choice among the buttons. Doom draws 160×120, which is its fastest."""
    import envpool

    task = "DefendTheCenter-v1"
    scenario = Path(envpool.make_spec(task).config.cfg_path).read_text()
    options = {"img_height": 64, "img_width": 64, "stack_num": 1, "use_combined_action": True}
    with tempfile.NamedTemporaryFile("w", suffix=".cfg") as small_screen:
        small_screen.write(scenario.replace("RES_320X240", "RES_160X120"))
        small_screen.flush()
        return _envpool(task, num_envs, seed, cfg_path=small_screen.name, **options)


def _minatar(game):
    """The game as MinAtar's -v1 ids give it."""
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def _envpool(task, num_envs, seed, **options):
    import envpool

    return envpool.make_gymnasium(task, num_envs=num_envs, seed=seed % 2**30, num_threads=1, **options)
