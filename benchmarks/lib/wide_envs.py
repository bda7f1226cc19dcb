"""Factories for the benchmarks' envs that have no Gymnasium id once their package is imported."""


def minatar_breakout():
    return _minatar("breakout")


def minatar_space_invaders():
    return _minatar("space_invaders")


def fetch_reach(num_envs, seed):
    return _envpool("FetchReach-v4", num_envs, seed)


def starpilot(num_envs, seed):
    return _envpool("StarpilotEasy-v0", num_envs, seed)


def defend_the_center(num_envs, seed):
    return _envpool("DefendTheCenter-v1", num_envs, seed, use_combined_action=True)  # One choice among the buttons.


def _minatar(game):
    """The game as MinAtar's -v1 ids give it."""
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def _envpool(task, num_envs, seed, **options):
    import envpool

    return envpool.make_gymnasium(task, num_envs=num_envs, seed=seed % 2**30, num_threads=1, **options)
