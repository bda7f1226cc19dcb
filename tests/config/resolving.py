"""Resolves settings without building the same emulator again for each test."""

import functools
from unittest import mock

from impala.build.resolve import resolve
from impala.config.layers import from_toml, to_toml
from impala.envs import factory

_describe = factory.describe


@functools.cache
def _spec_of(config_text):
    return _describe(from_toml(config_text))


def resolved(asked, **options):
    """Return the config that `resolve` makes of `asked`."""
    with mock.patch.object(factory, "describe", lambda config, like: _spec_of(to_toml(config))):
        return resolve(asked, **options).config
