"""Decides which weights to evaluate and when. Every evaluation of a run goes through here, one at a time.

goal      The newest weights, once the training score has reached `stop_at_score`. If they do too, it is solved.
best      The best weights, when the run ends, or sooner if the training score falls far below their estimate.
periodic  The newest weights, every `eval.every`.
video     The newest weights, every `eval.video_every`.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from impala.checkpoints.best import Best
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, checkpoint_bytes, read_progress
from impala.config.schema import Config
from impala.config.units import format_count, format_score
from impala.envs.multitask import Tasks
from impala.evaluation.estimate import Estimator
from impala.evaluation.evaluator import EvaluationFailed, Evaluator
from impala.evaluation.play import EvalRequest
from impala.metrics.scores import is_full, score_deviation, task_sums
from impala.spec import EnvSpec
from impala.stats import MIN_WINDOW, EnvStats, Evaluation, Progress

log = logging.getLogger(__name__)

Purpose = Literal["goal", "best", "periodic", "video"]

# Training waits for at most this many env steps of evaluation: a share of those trained on, and some more.
BUDGET_SHARE = 0.1
BUDGET_STEPS = 5_000
# After training, the last evaluations may take this share of the run's time, or these seconds if that is more.
_FINAL_SHARE = 0.1
_FINAL_SECONDS = 30.0

# Short episodes are cheap and noisy, so a goal or the best is measured on as many as take these steps, within limits.
_AMPLE_STEPS = 10_000
_MOST_EPISODES = 400
_FEWEST_EPISODES = {"goal": MIN_WINDOW, "best": 5}
_MAX_FAILURES = 2  # After these, with no success, the env is taken to be playable only where the actors are.


class Verdict(NamedTuple):
    """What an evaluation means for the run."""

    periodic: Evaluation | None = None  # A result for evaluations.jsonl.
    frames: int = 0  # The frames that the evaluated weights had been trained on.
    solved_score: float | None = None  # Set if the run is solved.


class _Job(NamedTuple):
    purpose: Purpose
    checkpoint: Checkpoint


class EvaluationSchedule:
    def __init__(
        self, config: Config, spec: EnvSpec, folder: RunFolder, evaluator: Evaluator, live: Callable[[], Checkpoint]
    ) -> None:
        """`live` returns the run as it is now, with tensors that training goes on changing."""
        self._config = config
        self._spec = spec
        self._tasks = Tasks(config.env)
        self._folder = folder
        self._evaluator = evaluator
        self._live = live
        self._best = Best(folder)
        self._estimator = Estimator(config, spec)
        # A run may go on from a checkpoint that is older than its best, and had scores for fewer tasks.
        known = (live().progress, read_progress(folder.best) or Progress())
        self._scored_tasks = max(len(task_sums(progress.recent_scores)) for progress in known)

        self._job: _Job | None = None
        self._failures = 0
        self._has_succeeded = False
        self._steps_on_the_best = 0.0
        self._evaluated_frames: dict[Purpose, int] = {}  # Of the last weights that each purpose has had.
        self._measured_frames: int | None = None  # Of the weights that `_measured_score` was measured on.
        passed = read_progress(folder.passed)
        self._measured_score = passed.own_score if passed else None
        intervals: dict[Purpose, float | None] = {"periodic": config.eval.every, "video": config.eval.video_every}
        self._intervals = {purpose: seconds for purpose, seconds in intervals.items() if seconds}
        self._due_at = {purpose: time.monotonic() + seconds for purpose, seconds in self._intervals.items()}

    @property
    def best_score(self) -> float | None:
        return self._best.measured_score

    def own_score(self, progress: Progress) -> float | None:
        """Return what the run's policy has scored, if it has been measured: the weights that passed, or the newest."""
        if progress.solved_score is not None or progress.frames == self._measured_frames:
            return self._measured_score
        return None

    def note_batch(self, envs: Sequence[EnvStats], lag: float, envs_at_play: int, progress: Progress) -> None:
        """Call this after each update, so that the training score can nominate the best weights."""
        estimate = self._estimator.add(envs, lag, envs_at_play, progress)
        if self._config.eval.decides:
            return
        self._best.remember_version(progress.updates, self._estimator.age(progress.updates), self._live)
        scored_tasks = len(task_sums(progress.recent_scores))
        if 0 < self._scored_tasks < scored_tasks:  # Another task has joined the score.
            self._best.forget_record()
        self._scored_tasks = max(self._scored_tasks, scored_tasks)
        if estimate is not None:
            self._best.offer_estimate(estimate)

    def advance(self, progress: Progress, should_stop: Callable[[], bool]) -> Verdict:
        """Start the evaluation that is most due, if none is under way, and take any result. Call it between updates."""
        if self._job is None:
            if self._has_reached_goal(progress) and self._cannot_evaluate():
                log.warning("the weights cannot be evaluated on this machine, so the training score alone decides")
                self._measured_score = None
                return Verdict(solved_score=progress.score)
            self._start_what_is_due(progress)
        return self._collect(lambda: self._evaluator.advance(self._budget(progress), should_stop))

    def finish(self, progress: Progress, should_stop: Callable[[], bool]) -> Verdict:
        """Once training has ended, check a goal that the last weights may have reached, and measure the best."""
        self.cancel()
        if self._config.eval.decides or progress.solved_score is not None:
            return Verdict()
        deadline = time.monotonic() + max(_FINAL_SECONDS, _FINAL_SHARE * progress.seconds)

        def is_too_late() -> bool:
            return should_stop() or time.monotonic() > deadline

        def measure(purpose: Purpose, checkpoint: Checkpoint | None) -> Verdict:
            if not is_too_late():
                self._start(purpose, checkpoint, progress)
            verdict = self._collect(lambda: self._evaluator.wait(is_too_late))
            self.cancel()
            return verdict

        if self._has_reached_goal(progress):
            verdict = measure("goal", self._live().copy("cpu"))
            if verdict.solved_score is not None:
                return verdict
        if self._best_is_unmeasured() and self._can_afford_best(progress):
            measure("best", self._best.checkpoint())
        # If the estimate was luck, the last weights may be better than those that it picked.
        best = self._best.measured_score
        may_be_better = best is not None and progress.score is not None and progress.score > best
        if may_be_better and self._measured_frames != progress.frames and self._can_afford_best(progress):
            measure("best", self._live().copy("cpu"))
        return Verdict()

    def save_best(self) -> None:
        self._best.save()

    def go_back(self) -> None:
        """Forget what is later than the checkpoint that the run has gone back to. The best stays."""
        self.cancel()
        self._best.go_back()
        self._estimator = Estimator(self._config, self._spec)
        self._evaluated_frames.clear()
        self._measured_frames = None

    def cancel(self) -> None:
        self._evaluator.cancel()
        self._job = None

    def _start_what_is_due(self, progress: Progress) -> None:
        now = time.monotonic()
        due = [purpose for purpose, at in self._due_at.items() if at <= now and self._is_new(purpose, progress)]
        may_check_goal = self._has_reached_goal(progress) and self._can_check_goal(progress)
        # Checks of the goal can follow one another for long, so they take turns with the others.
        if may_check_goal and (not due or self._last_purpose() != "goal"):
            log.info("the score has reached %g; checking that these weights hold it", self._config.stop_at_score)
            self._start("goal", self._live().copy("cpu"), progress)
        elif due:
            purpose = min(due, key=self._due_at.__getitem__)
            self._due_at[purpose] = now + self._intervals[purpose]
            self._start(purpose, self._live().copy("cpu"), progress)
        elif self._best_is_in_doubt(progress):
            assert self._best.record is not None
            record = format_score(self._best.record)
            log.info("the score has fallen from %s; checking the weights that earned that", record)
            self._steps_on_the_best += self._cost("best", progress)
            self._start("best", self._best.checkpoint(), progress)

    def _start(self, purpose: Purpose, checkpoint: Checkpoint | None, progress: Progress) -> None:
        if checkpoint is None:
            return
        settings = self._config.eval
        frames = checkpoint.progress.frames
        request = EvalRequest(episodes=1, greedy=settings.greedy, max_steps=settings.max_steps, seed=frames)
        if purpose == "video":
            request = request.model_copy(update={"video": self._folder.videos.absolute() / f"{frames:015}.mp4"})
        elif purpose == "periodic":
            request = request.model_copy(update={"episodes": settings.episodes})
        else:
            # The result is compared with the training score, so it samples actions too, and covers the same tasks.
            scored = task_sums(progress.recent_scores)
            tasks = [index for index, name in enumerate(self._tasks.names) if name in scored]
            episodes = self._episodes(purpose, progress)
            request = request.model_copy(update={"episodes": episodes, "greedy": False, "tasks": tasks or None})

        # A stored checkpoint lacks the env's secrets, so it is played with the run's config.
        self._evaluator.start(checkpoint._replace(config=self._config), request)
        self._job = _Job(purpose, checkpoint)
        self._evaluated_frames.pop(purpose, None)  # So that the dict stays in the order of the starts.
        self._evaluated_frames[purpose] = frames

    def _collect(self, get_result: Callable[[], Evaluation | None]) -> Verdict:
        job = self._job
        if job is None:
            return Verdict()
        try:
            result = get_result()
        except EvaluationFailed as error:
            log.warning("an evaluation has failed, which does not affect training: %s", error)
            self._job = None
            if job.purpose != "video":
                self._failures += 1
            return Verdict()
        if result is None:
            return Verdict()
        self._job = None
        if job.purpose == "video":
            return Verdict()
        self._has_succeeded = True
        return self._judge(job, result)

    def _judge(self, job: _Job, result: Evaluation) -> Verdict:
        """Let a result decide the best checkpoint and whether the run is solved, if that is its purpose."""
        frames = job.checkpoint.progress.frames
        score = result.mean
        stderr = format_score(result.stderr, 2)
        log.info("the weights of %s frames score %s ± %s", format_count(frames), format_score(score), stderr)
        verdict = Verdict(result if job.purpose == "periodic" else None, frames)
        if job.purpose == "periodic" and not self._config.eval.decides:
            return verdict

        goal = self._config.stop_at_score
        has_passed = job.purpose != "best" and goal is not None and score >= goal
        self._measured_frames = frames
        self._measured_score = score
        self._best.offer_measured(job.checkpoint, score, outranks_estimates=has_passed or job.purpose == "periodic")
        if not has_passed:
            return verdict
        # Training has moved on from these weights, so they are kept as the run's policy.
        passed = replace(job.checkpoint.progress, own_score=score, solved_score=score)
        self._folder.replace(self._folder.passed, checkpoint_bytes(job.checkpoint._replace(progress=passed)))
        return verdict._replace(solved_score=score)

    def _has_reached_goal(self, progress: Progress) -> bool:
        goal = self._config.stop_at_score
        if goal is None or progress.score is None or self._config.eval.decides:
            return False
        if progress.score < goal or not is_full(progress.recent_scores, progress.window):
            return False
        return not self._awaits_a_task(progress)

    def _awaits_a_task(self, progress: Progress) -> bool:
        """Say whether a task that the score leaves out may yet finish an episode.

        A task counts as endless once it has played enough for a window of episodes that last `eval.max_steps`.
        """
        scored = task_sums(progress.recent_scores)
        endless_frames = progress.window * self._config.eval.max_steps * self._spec.frame_skip
        unscored = [name for name in self._tasks.names if name not in scored]
        return any(progress.task_frames.get(name, 0) < endless_frames for name in unscored)

    def _can_check_goal(self, progress: Progress) -> bool:
        """A check waits until the budget covers all of it, because the weights will be better by then."""
        is_affordable = self._evaluator.steps + self._cost("goal", progress) <= self._budget(progress)
        return self._is_new("goal", progress) and (is_affordable or not self._evaluator.delays_training)

    def _cannot_evaluate(self) -> bool:
        return self._failures >= _MAX_FAILURES and not self._has_succeeded

    def _best_is_unmeasured(self) -> bool:
        has_estimate = self._best.record is not None and self._best.measured_score is None
        return has_estimate and not self._cannot_evaluate()

    def _best_is_in_doubt(self, progress: Progress) -> bool:
        """An estimate far above the present score may have been a spike, and would then hide every later record."""
        record = self._best.record
        if not self._best_is_unmeasured() or record is None or progress.score is None or progress.opening is None:
            return False
        first_score, _ = progress.opening
        margin = max(score_deviation(progress.recent_scores, self._tasks), (record - first_score) / 4)
        # These checks may use only half of the budget, so that they never hold up a check of the goal for long.
        is_affordable = self._steps_on_the_best + self._cost("best", progress) <= self._budget(progress) / 2
        return record - progress.score > margin and is_affordable

    def _can_afford_best(self, progress: Progress) -> bool:
        return self._cost("best", progress) <= self._budget(progress)

    def _is_new(self, purpose: Purpose, progress: Progress) -> bool:
        return progress.frames > self._evaluated_frames.get(purpose, 0)

    def _last_purpose(self) -> Purpose | None:
        return next(reversed(self._evaluated_frames), None)

    def _budget(self, progress: Progress) -> float:
        return BUDGET_STEPS + BUDGET_SHARE * progress.frames / self._spec.frame_skip

    def _episodes(self, purpose: Purpose, progress: Progress) -> int:
        length = self._steps_for_an_episode(progress)
        wanted_steps = max(_AMPLE_STEPS, MIN_WINDOW * length)
        ample = int(min(wanted_steps, self._budget(progress) / 2) / length)
        return max(_FEWEST_EPISODES[purpose], min(ample, _MOST_EPISODES))

    def _cost(self, purpose: Purpose, progress: Progress) -> float:
        return self._episodes(purpose, progress) * self._steps_for_an_episode(progress)

    def _steps_for_an_episode(self, progress: Progress) -> float:
        """Return the steps of one episode of each task. Until this start has seen one, use the run's mean length."""
        mean_length = progress.frames / self._spec.frame_skip / max(1, progress.episodes)
        return self._estimator.steps_for_an_episode_of_each_task() or max(1.0, mean_length * len(self._tasks.names))
