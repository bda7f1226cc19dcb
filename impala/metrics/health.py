"""Names what ails a run's learning, in a sentence with a remedy."""

import logging
import math
from collections import defaultdict
from statistics import fmean

from impala.config.schema import Config
from impala.config.units import format_count
from impala.spec import EnvSpec
from impala.stats import ActorBatchStats, Progress, Row
from impala.system.text import printable
from impala.system.throttle import ThrottledLog

_STEPS, _FEWEST_UPDATES = 10_000, 5  # What a figure is averaged over, and what must have passed before it counts.
_VALUE_GRACE = 3  # For so many times that, the value may still be finding its feet.
_FIGURES = "entropy", "action_std", "kl", "lag", "explained_variance", "value_error", "value_target"
_LEAST_ENTROPY = 0.03  # Of the most that there can be.
_LEAST_STD = 0.02  # Where an action's bounds are ±1.
_LEAST_EXPLAINED = 0.05
_MOST_KL = 0.3
_BOUNDS = {"kl": (0, 10 * _MOST_KL), "explained_variance": (-1, 1)}  # Or one leap would linger.


class Health:
    def __init__(self, config: Config, spec: EnvSpec, progress: Progress) -> None:
        self._config, self._actions, self._progress = config, spec.actions, progress
        self._is_masked = spec.masked
        self._means: dict[str, float] = {}
        self._waiting: defaultdict[str, list[float]] = defaultdict(list)
        self._first = self._last = progress.updates
        self._memory = max(_FEWEST_UPDATES, round(_STEPS / (config.fleet.batch * config.fleet.unroll)))
        self._peak = -math.inf
        self._log = ThrottledLog()

    def note(self, part: ActorBatchStats) -> None:
        if part.outlier:
            text = f"{printable(part.actor)} sent an observation of {part.outlier:.3g}, far beyond its usual ones"
            self._log.write(logging.WARNING, "outlier", f"{text}; check its env")

    def diagnose(self, row: Row) -> str:
        """Take the next row of metrics. Return nothing for a healthy run."""
        self._average(row)
        if self._last - self._first < self._memory:
            return ""
        means, is_learning = self._means, self._is_learning()

        if not self._progress.rewarded:
            remedy = "check the env's rewards" + ", or add --curiosity icm" * (self._config.curiosity == "none")
            return f"no reward has been seen in {format_count(row['frames'])} frames; {remedy}"
        is_stuck = self._is_certain() and not is_learning
        if means.get("kl", 0) > _MOST_KL and not self._config.replay.ratio:  # Replayed unrolls are far off anyway.
            why = (
                f"the policy is a KL of {means['kl']:.2g} from the actors'"
                + ", and its entropy has collapsed" * is_stuck
            )
            remedy = "lower --optim.lr" + ", or --fleet.target-lag" * (means.get("lag", 0) > 3)
            return f"the steps are too large: {why}; {remedy}"
        if is_stuck:
            remedy = "raise --loss.entropy-weight or lower --optim.lr, and go back with --resume-from best"
            return f"the entropy has collapsed, so the policy has stopped exploring without a good score; {remedy}"
        if means.get("explained_variance", 1) < _LEAST_EXPLAINED and self._last >= _VALUE_GRACE * self._memory:
            # Where luck decides the returns, the best that a value can do is to have their mean right.
            is_biased = abs(means["value_error"]) > 0.5 * abs(means["value_target"])
            if is_biased or not is_learning:
                remedy = "raise --loss.value-weight, or add --model.core lstm if the env hides what matters"
                return f"the value explains nothing of the returns' variance; {remedy}"
        return ""

    def _average(self, row: Row) -> None:
        """Weigh figures by updates. Those of a row that falls in the middle of one wait for its end."""
        for name in row.keys() & _FIGURES:
            low, high = _BOUNDS.get(name, (-math.inf, math.inf))
            self._waiting[name].append(min(high, max(low, row[name])))
        passed, self._last = row["updates"] - self._last, row["updates"]
        if passed:
            share = passed / max(passed, min(self._memory, self._last - self._first))
            for name, values in self._waiting.items():
                mean = fmean(values)
                self._means[name] = (1 - share) * self._means.get(name, mean) + share * mean
            self._waiting.clear()

    def _is_certain(self) -> bool:
        if self._actions.continuous:
            return self._means.get("action_std", 1) < _LEAST_STD
        if self._is_masked:  # There may be little to choose from.
            return False
        return self._means.get("entropy", math.inf) < _LEAST_ENTROPY * sum(map(math.log, self._actions.sizes))

    def _is_learning(self) -> bool:
        """Say whether the score is clearly above where it began, and has kept most of its gain."""
        score, opening = self._progress.score, self._progress.opening
        if score is None or opening is None:
            return True  # There is no telling.
        self._peak, (began, spread) = max(self._peak, score), opening
        if self._config.init_from or self._progress.had_head_start:  # It may have begun as well as it can play.
            return score >= began - spread
        return score - began > max(spread, (self._peak - began) / 3)
