"""Which settings did best. Scores are only ever compared within one env."""

import math
from collections import defaultdict
from typing import NamedTuple

from impala.compare.estimates import iqm
from impala.config.schema import scored_against
from impala.config.units import format_score
from impala.sweep.space import Dimension, Settings, identity
from impala.sweep.state import Trial
from impala.system.text import one_line

# Besides the env's arguments, these can change the game or its rewards.
_ENV_VARIANTS = ("env_wrapper", "atari.mode", "atari.difficulty", "atari.sticky", "atari.max_game_frames")


class Ranking(NamedTuple):
    """The points that were tried on one env, from the best to the worst."""

    env: Settings  # The varied settings that choose the env. It is empty if the sweep has only one.
    points: list[list[Trial]]


def find_env_keys(space: list[Dimension], draws_from_ranges: bool) -> list[str]:
    """List the varied settings that can change what a score means.

    Nothing tells whether an argument or a wrapper changes the rewards, so each of its values counts as an env of its
    own. There are two exceptions, in which the user has plainly asked to compare those values: a range that a search
    draws from, and a sweep that varies nothing else.
    """
    names = [dimension.key for dimension in space if dimension.key == "env" or _changes_reference(dimension)]
    variants = []
    for dimension in space:
        is_variant = dimension.key in _ENV_VARIANTS or dimension.key.startswith("env_args.")
        if is_variant and not (dimension.is_range and draws_from_ranges):
            variants.append(dimension.key)
    if len(names) + len(variants) == len(space):
        return names
    return names + variants


def _changes_reference(dimension: Dimension) -> bool:
    references = {scored_against(str(value).lower()) for value in dimension.values}
    return dimension.key == "opponent" and len(references) > 1


def env_of(settings: Settings, env_keys: list[str]) -> Settings:
    return {key: settings[key] for key in env_keys}


def without_env(settings: Settings, env: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in env}


def scores_of(point: list[Trial]) -> list[float]:
    return [trial.score for trial in point if trial.score is not None]


def rank(points: list[list[Trial]], env_keys: list[str]) -> list[Ranking]:
    """Rank each env's points by their IQM over seeds. Those with a trial that was pruned or has failed come last."""
    rankings: dict[str, Ranking] = {}
    for point in points:
        env = env_of(point[0].settings, env_keys)
        rankings.setdefault(identity(env), Ranking(env, [])).points.append(point)
    for ranking in rankings.values():
        ranking.points.sort(key=_merit, reverse=True)
    return list(rankings.values())


def overall_winner(rankings: list[Ranking]) -> list[Trial] | None:
    """Return the point whose settings have the best mean rank over the envs, on the first env that has a score.

    Settings come last on an env where they were not tried. Returns None if no trial has a score.
    """
    scored = [ranking for ranking in rankings if scores_of(ranking.points[0])]
    if not scored:
        return None
    places_above_last: defaultdict[str, int] = defaultdict(int)
    for env, points in scored:
        for place, point in enumerate(points):
            places_above_last[identity(without_env(point[0].settings, env))] += len(points) - place

    env, points = scored[0]
    if len(scored) == 1:
        return points[0]
    candidates = [point for point in points if scores_of(point)]
    return max(candidates, key=lambda point: places_above_last[identity(without_env(point[0].settings, env))])


def best_trial(point: list[Trial]) -> Trial:
    return max(point, key=lambda trial: -math.inf if trial.score is None else trial.score)


def describe_settings(settings: Settings) -> str:
    return one_line(" ".join(f"{key}={value}" for key, value in settings.items()))


def describe_score(score: float | None) -> str:
    return "no score" if score is None else f"score {format_score(score)}"


def _merit(point: list[Trial]) -> tuple[bool, float]:
    scores = scores_of(point)
    if not scores:
        return False, -math.inf
    is_whole = all(trial.status in ("finished", "solved") for trial in point)
    return is_whole, iqm([scores])
