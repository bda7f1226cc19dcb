"""From an env's name to running envs. Each family is a file with three functions, and a line of this dict."""

import numpy as np

from impala.apart import apart
from impala.config.defaults import Layer
from impala.config.schema import Config
from impala.envs import atari_family, gym_family
from impala.envs.gym import Env
from impala.envs.gym import close as close
from impala.errors import UsageError
from impala.layout import Layout
from impala.trajectory import Envs

FAMILIES = {
    "atari": atari_family,
    "gymnasium": gym_family,  # Last, for it takes any name. Its defaults are those of pixels or of vector.
}


def identify(env: str) -> tuple[str, Layer]:
    """Return the env's family, and the settings that its name implies. `env` among them is its one usual spelling."""
    return next((name, implied) for name, family in FAMILIES.items() if (implied := family.identify(env)))


def make_envs(config: Config, count: int, seed: int) -> Envs:
    # Drawn rather than counted up, which would overlap with the next actor's; and they fit the emulator's int32.
    seeds = np.random.default_rng(seed).integers(2**31, size=count).tolist()
    with apart():
        return FAMILIES[identify(config.env)[0]].make_envs(config, seeds)  # type: ignore[no-any-return]


def make_env(config: Config, render_mode: str | None = None) -> Env:
    """Build one env, as a Gymnasium env."""
    with apart():
        return FAMILIES[identify(config.env)[0]].make_env(config, render_mode)  # type: ignore[no-any-return]


def probe(config: Config) -> Layout:
    """Build one env to learn its layout."""
    try:
        envs = make_envs(config, 1, 0)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build env {config.env!r}: {type(error).__name__}: {error}") from error
    close(envs)
    return envs.layout
