"""Sorts runs into groups that differ only in their seeds and envs.

A stored config does not say which of its values the user chose, and each env brings defaults of its own. So only a
setting that differs between runs of one env can tell groups apart.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from impala.compare.results import Result
from impala.config.defaults import Layer
from impala.system.text import one_line


class Group(NamedTuple):
    label: str
    short_label: str  # Without the settings that most of the groups have.
    # The settings in which the groups differ. One that depends on the env is a table of its values, by env.
    settings: Layer
    results: list[Result]

    @property
    def envs(self) -> set[str]:
        return {result.env for result in self.results}


def find_groups(results: list[Result]) -> list[Group]:
    envs = _split(results, lambda result: result.env)
    varied = _varied_keys(envs)
    shared = {key: set.intersection(*(_values(env, key) for env in envs)) for key in varied}
    # A key that has the same values on every env is the likeliest to be what the user varied.
    by_likelihood = sorted(varied, key=lambda key: _values(results, key) != shared[key])

    groups = _split(results, lambda result: _value(result, "algo"))
    for key in _telling_keys(results, by_likelihood):
        groups = [part for group in groups for part in _split_by_choice(group, key, shared[key])]

    # Another algorithm brings defaults of its own, which would only lengthen the labels.
    labelled = _varied_keys(_split(results, lambda result: (result.env, _value(result, "algo"))))
    if len(_values(results, "algo")) > 1:
        labelled = ["algo", *labelled]
        varied = list(dict.fromkeys(["algo", *varied]))
    words = [_label_words(members, labelled) for members in groups]
    counts = Counter(word for own in words for word in own)

    found = []
    for members, own in zip(groups, words, strict=True):
        label = " ".join(own) or one_line(members[0].settings["algo"])
        short_label = " ".join(word for word in own if 2 * counts[word] <= len(groups)) or "baseline"
        found.append(Group(label, short_label, _settings(members, varied), members))
    return found


def _split_by_choice(results: list[Result], key: str, everywhere: set[str]) -> list[list[Result]]:
    """Split runs by their value of `key`, and keep together those that left it at their env's default.

    A default also depends on the algorithm and on other settings, so `results` must already agree on those.
    `everywhere` holds the values that each env has in some run of the whole comparison.
    """
    envs = _split(results, lambda result: result.env)
    shared = set.intersection(*(_values(env, key) for env in envs))
    extras = [_values(env, key) - shared for env in envs]
    # If each env has just one value besides those that all have, those are the envs' defaults, and match each other.
    # But if every env has all of those in other runs, then the user chose them, and these runs are a grid with gaps.
    are_defaults = all(len(own) == 1 for own in extras) and not set.union(*extras) <= everywhere

    def choice(result: Result) -> str | None:
        value = _value(result, key)
        return None if are_defaults and value not in shared else value

    return _split(results, choice)


def _varied_keys(parts: list[list[Result]]) -> list[str]:
    """List the keys that have several values within any one of the parts."""
    keys = dict.fromkeys(key for part in parts for result in part for key in result.settings)
    return [key for key in keys if any(len(_values(part, key)) > 1 for part in parts)]


def _telling_keys(results: list[Result], candidates: list[str]) -> list[str]:
    """Leave out each key that follows from the env, the algorithm and the keys before it."""
    keys: list[str] = []
    for key in candidates:
        parts = _split(results, lambda result: (result.env, *(_value(result, known) for known in ["algo", *keys])))
        if any(len(_values(part, key)) > 1 for part in parts):
            keys.append(key)
    return keys


def _settings(members: list[Result], keys: list[str]) -> Layer:
    settings = {}
    for key in keys:
        if len(_values(members, key)) == 1:
            settings[key] = members[0].settings.get(key)
        else:
            settings[key] = {result.env: result.settings.get(key) for result in members}
    return settings


def _label_words(members: list[Result], keys: list[str]) -> list[str]:
    by_env = sorted(members, key=lambda result: result.env)
    words = []
    for key in keys:
        values = dict.fromkeys(str(result.settings.get(key)) for result in by_env)
        words.append(one_line(f"{key}={'/'.join(values)}"))
    return words


def _split(results: Iterable[Result], by: Callable[[Result], Hashable]) -> list[list[Result]]:
    parts = defaultdict(list)
    for result in results:
        parts[by(result)].append(result)
    return list(parts.values())


def _value(result: Result, key: str) -> str:
    """Return a setting as text, because a list cannot be in a set, and NaN differs from itself."""
    return repr(result.settings.get(key))


def _values(results: Iterable[Result], key: str) -> set[str]:
    return {_value(result, key) for result in results}
