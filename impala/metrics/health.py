"""Says what is wrong with a run's learning, in a sentence with a remedy."""

import logging
import math

from impala.config.schema import Config
from impala.config.units import format_count
from impala.envs.multitask import task_names
from impala.metrics.scores import task_sums
from impala.spec import EnvSpec
from impala.stats import ActorBatchStats, Progress
from impala.system.text import printable
from impala.system.throttle import ThrottledLog

# A metric is averaged over this many steps, and at least this many updates. No verdict is given any sooner.
_AVERAGED_STEPS = 10_000
_AVERAGED_UPDATES = 5
_VALUE_GRACE = 3  # The value is given this many times as long, because it starts out knowing nothing.

_WATCHED = ("entropy", "action_std", "kl", "lag", "explained_variance", "value_error", "value_target")
_LOWEST_ENTROPY = 0.03  # As a share of the most that there can be.
_LOWEST_ACTION_STD = 0.02  # Where an action's bounds are ±1.
_LOWEST_EXPLAINED_VARIANCE = 0.05
_HIGHEST_KL = 0.3
_HIGH_LAG = 3
# These are clamped before they are averaged, because one extreme update would otherwise linger in the mean.
_BOUNDS = {"kl": (0, 10 * _HIGHEST_KL), "explained_variance": (-1, 1)}

_REWARD_OUTLIER = 1000  # Times the next largest reward.
_REWARDS_COMPARED = 4  # Parts of batches that must have had a reward before one can count as an outlier.
_TASKS_NAMED = 5


class Health:
    def __init__(self, config: Config, spec: EnvSpec, start: Progress) -> None:
        self._config = config
        self._spec = spec
        self._first_update = start.updates
        self._last_update = start.updates
        steps_in_a_batch = config.fleet.batch * config.fleet.unroll
        self._averaged_updates = max(_AVERAGED_UPDATES, round(_AVERAGED_STEPS / steps_in_a_batch))
        self._means: dict[str, float] = {}
        self._highest_score = -math.inf
        self._rewards = _RewardWatch()
        self._log = ThrottledLog()

    def note(self, part: ActorBatchStats) -> None:
        """Name an actor that has sent a value far beyond the usual ones."""
        if part.outlier:
            self._warn_of_outlier(part.actor, f"an observation of {part.outlier:.3g}")
        outlier = self._rewards.add(part)
        if outlier is not None:
            self._warn_of_outlier(outlier.actor, f"a reward of size {outlier.largest_reward:.3g}")

    def diagnose(self, progress: Progress, metrics: dict[str, float]) -> str:
        """Take the metrics since the last call. Return an empty string for a healthy run."""
        self._average(progress.updates, metrics)
        unscored = self._unscored_tasks(progress)
        if progress.updates - self._first_update < self._averaged_updates:
            return unscored
        return self._learning_fault(progress) or unscored

    def _warn_of_outlier(self, actor: str, what: str) -> None:
        text = f"{printable(actor)} sent {what}, far beyond the usual ones; check its env"
        self._log.write(logging.WARNING, "outlier", text)

    def _average(self, updates: int, metrics: dict[str, float]) -> None:
        """Move the running means toward these metrics, by as much as the updates behind them weigh."""
        new_updates = updates - self._last_update
        self._last_update = updates
        if not new_updates:
            return
        remembered = min(self._averaged_updates, updates - self._first_update)
        weight = min(1.0, new_updates / remembered)
        for name in metrics.keys() & _WATCHED:
            low, high = _BOUNDS.get(name, (-math.inf, math.inf))
            value = min(high, max(low, metrics[name]))
            self._means[name] = (1 - weight) * self._means.get(name, value) + weight * value

    def _unscored_tasks(self, progress: Progress) -> str:
        """Name the tasks that have finished no episode while each of the others has finished many."""
        sums = task_sums(progress.recent_scores)
        if not sums or any(total.episodes < progress.window for total in sums.values()):
            return ""
        unscored = [name for name in task_names(self._config.env) if name not in sums]
        if not unscored:
            return ""
        names = ", ".join(unscored[:_TASKS_NAMED])
        if len(unscored) > _TASKS_NAMED:
            names += f" and {len(unscored) - _TASKS_NAMED} more"
        return f"no episode of {names} has ended, so the score is that of the other tasks; give it a time limit"

    def _learning_fault(self, progress: Progress) -> str:
        if not progress.rewarded:
            remedy = "check the env's rewards"
            if self._config.curiosity == "none":
                remedy += ", or add --curiosity icm"
            return f"no reward has been seen in {format_count(progress.frames)} frames; {remedy}"

        is_learning = self._is_learning(progress)
        has_collapsed = self._is_deterministic() and not is_learning
        kl = self._means.get("kl", 0)
        # Replayed unrolls are far from the policy whatever the size of its steps.
        if kl > _HIGHEST_KL and not self._config.replay.ratio:
            evidence = f"the policy is a KL of {kl:.2g} from the actors'"
            if has_collapsed:
                evidence += ", and its entropy has collapsed"
            lag = self._means.get("lag", 0)
            if lag > _HIGH_LAG:
                remedy = "lower --fleet.target-lag, or raise --fleet.batch"
                return f"the unrolls are too stale: at a lag of {lag:.0f}, {evidence}; {remedy}"
            return f"the steps are too large: {evidence}; lower --optim.lr"

        if has_collapsed:
            remedy = "raise --loss.entropy-weight or lower --optim.lr, and go back with --resume-from best"
            return f"the entropy has collapsed, so the policy has stopped exploring without a good score; {remedy}"

        if self._value_is_useless(progress, is_learning):
            remedy = "raise --loss.value-weight, or add --model.core lstm if the env hides what matters"
            return f"the value explains nothing of the returns' variance; {remedy}"
        return ""

    def _is_deterministic(self) -> bool:
        actions = self._spec.actions
        if actions.continuous:
            return self._means.get("action_std", 1) < _LOWEST_ACTION_STD
        if self._spec.masked:  # The mask may leave little to choose from.
            return False
        most_entropy = sum(math.log(options) for options in actions.discrete)
        return self._means.get("entropy", math.inf) < _LOWEST_ENTROPY * most_entropy

    def _is_learning(self, progress: Progress) -> bool:
        """Say whether the score is clearly above where it began, and has kept most of its gain."""
        if progress.score is None or progress.opening is None:
            return True  # It is too early to tell.
        self._highest_score = max(self._highest_score, progress.score)
        first_score, deviation = progress.opening
        if self._config.init_from or progress.had_head_start:  # It may have begun as well as it can play.
            return progress.score >= first_score - deviation
        return progress.score - first_score > max(deviation, (self._highest_score - first_score) / 3)

    def _value_is_useless(self, progress: Progress, is_learning: bool) -> bool:
        if progress.updates < _VALUE_GRACE * self._averaged_updates:
            return False
        if self._means.get("explained_variance", 1) >= _LOWEST_EXPLAINED_VARIANCE:
            return False
        # Where luck decides the returns, the best that a value can do is to have their mean right.
        is_biased = abs(self._means["value_error"]) > 0.5 * abs(self._means["value_target"])
        return is_biased or not is_learning


class _RewardWatch:
    """Finds a reward that dwarfs all the others, even if it came before them."""

    def __init__(self) -> None:
        self._largest: list[ActorBatchStats] = []  # The two parts with the largest rewards, in falling order.
        self._count = 0

    def add(self, part: ActorBatchStats) -> ActorBatchStats | None:
        """Return the part that holds an outlier, once for each."""
        if not part.largest_reward:
            return None
        self._count += 1
        self._largest = sorted([*self._largest, part], key=lambda kept: -kept.largest_reward)[:2]
        if self._count < _REWARDS_COMPARED:
            return None
        largest, runner_up = self._largest
        if largest.largest_reward <= _REWARD_OUTLIER * runner_up.largest_reward:
            return None
        return self._largest.pop(0)
