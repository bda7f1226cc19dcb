"""Puts the groups' scores on one scale, and ranks the groups by their interquartile means."""

from typing import NamedTuple

from impala.compare.estimates import Interval, few_seeds_caution, iqm, iqm_interval, probability_of_improvement
from impala.compare.groups import Group, find_groups
from impala.compare.results import Result
from impala.config.units import format_count
from impala.envs.atari.scores import find_rom, human_ranges
from impala.errors import UsageError

MAX_RIVALS = 20


class Scale(NamedTuple):
    name: str
    ranges: dict[str, tuple[float, float]]  # For each env, the scores that become 0 and 1.
    is_relative: bool = False  # Whether those are scores of the compared runs.

    def normalize(self, result: Result) -> float:
        zero, one = self.ranges[result.env]
        if zero == one:
            return 0.5  # All the runs tie on this env.
        return (result.score - zero) / (one - zero)


class Standing(NamedTuple):
    group: Group
    scores: list[list[float]]  # Normalised, for each env.
    iqm: float
    interval: Interval | None


class Comparison(NamedTuple):
    standings: list[Standing]  # From the best to the worst.
    scale: Scale
    cautions: list[str]

    def chances(self, standing: Standing) -> list[float]:
        """Return the probability that one group beats each of the best, in their order."""
        return [probability_of_improvement(standing.scores, rival.scores) for rival in self.standings[:MAX_RIVALS]]


def compare(results: list[Result]) -> Comparison:
    """Compare the groups on the envs that all of them have. Raises UsageError if there is no such env."""
    groups = find_groups(results)
    envs = set.intersection(*(group.envs for group in groups))
    if not envs:
        lines = [f"  {group.label}: {', '.join(sorted(group.envs))}" for group in groups[:MAX_RIVALS]]
        raise UsageError("\n".join(["no env was played with all of these settings, so name fewer runs:", *lines]))
    left_out = sorted({result.env for result in results} - envs)
    cautions = [f"{env} is left out, because not every group has a run on it" for env in left_out]

    groups = [group._replace(results=[result for result in group.results if result.env in envs]) for group in groups]
    cautions += [caution for group in groups for caution in _short_run_cautions(group)]
    scale = _choose_scale([result for result in results if result.env in envs])
    standings = sorted((_standing(group, scale) for group in groups), key=lambda standing: -standing.iqm)
    if scale.is_relative and len(groups) == 1:
        cautions.append("there is one group, and it is scaled by its own runs, so its IQM says nothing; name one env")
    caution = few_seeds_caution(min(len(own) for standing in standings for own in standing.scores))
    if caution:
        cautions.append(caution)
    return Comparison(standings, scale, cautions)


def _short_run_cautions(group: Group) -> list[str]:
    """Name the runs that stopped, unsolved, with under half the frames of another run of their group and env."""
    most: dict[str, int] = {}
    for result in group.results:
        most[result.env] = max(most.get(result.env, 0), result.frames or 0)
    cautions = []
    for result in group.results:
        if result.frames is not None and 2 * result.frames < most[result.env] and not result.is_solved:
            stopped = f"{result.run} stopped at {format_count(result.frames)} frames"
            cautions.append(f"{stopped}, and counts in a group with a run of {format_count(most[result.env])}")
    return cautions


def _choose_scale(results: list[Result]) -> Scale:
    envs = sorted({result.env for result in results})
    if len(envs) == 1:
        return Scale(f"score on {envs[0]}", {envs[0]: (0.0, 1.0)})
    games = {env: human_ranges()[rom] for env in envs if (rom := find_rom(env))}
    if len(games) == len(envs):
        return Scale(f"human-normalised score on {len(envs)} games", games)

    ranges = {}
    for env in envs:
        scores = [result.score for result in results if result.env == env]
        ranges[env] = (min(scores), max(scores))
    return Scale(f"min–max normalised score on {len(envs)} envs", ranges, is_relative=True)


def _standing(group: Group, scale: Scale) -> Standing:
    # They are sorted, so that the order in which the runs were named does not change the bootstrap's draws.
    scores = [sorted(scale.normalize(result) for result in group.results if result.env == env) for env in scale.ranges]
    return Standing(group, scores, iqm(scores), iqm_interval(scores))
