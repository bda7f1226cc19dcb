"""Atari as a family of envs."""

from typing import cast

from impala.config.defaults import Layer
from impala.config.schema import Config
from impala.envs.atari import AtariEnvs
from impala.envs.atari_ids import AtariId, parse_atari_id
from impala.envs.atari_single import AtariEnv
from impala.errors import UsageError


def identify(env: str) -> Layer | None:
    atari = parse_atari_id(env)
    return {"env": atari.name, "atari": {"frame_skip": atari.frame_skip, "sticky": atari.sticky}} if atari else None


def make_envs(config: Config, seeds: list[int]) -> AtariEnvs:
    if config.env_args:
        raise UsageError(f"Atari takes no --env-arg ({', '.join(config.env_args)}); use the --atari.* settings")
    return AtariEnvs(cast(AtariId, parse_atari_id(config.env)).rom, config.atari, seeds, config.log_info)


def make_env(config: Config, render_mode: str | None) -> AtariEnv:
    return AtariEnv(cast(AtariId, parse_atari_id(config.env)).rom, config.atari, render_mode)
