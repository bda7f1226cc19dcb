"""Runs the real scheduler and strategies, with a formula in the place of training."""

import json
import math
import tomllib

from impala.checkpoints.folder import RunFolder
from impala.config.schema import Config
from impala.sweep.job import Report
from impala.sweep.scheduler import Placement, Scheduler, TrialOptions

FRAMES = 200
STRIDE = 10  # The frames that a job trains on for each report.


def peak_at_a_thousandth(settings):
    return 10 - abs(math.log10(settings["optim"]["lr"]) + 3)


class Formula:
    """A runner whose score grows towards `final_score(settings)`. Its checkpoints hold its frames and its score."""

    def __init__(self, final_score, jobs, episode_frames):
        self._episode_frames = episode_frames
        self._final_score = final_score
        self._jobs = jobs

    def start(self, job):
        self._jobs.append(job)
        self._job = job
        self._folder = RunFolder(job.run)
        self._is_stopped = False
        saved = self._folder.checkpoint_paths()
        if job.adopt and job.adopt.exists():
            saved.append(job.adopt)
        self._frames, self._score = json.loads(saved[-1].read_text()) if saved else (0, 0.0)
        self._began_at = self._frames

    def report(self):
        if self._is_stopped:
            return Report(self._frames, self._score, is_over=True, error="stopped")
        final_score = self._final_score(tomllib.loads(self._job.settings))
        if final_score is None:
            return Report(is_over=True, error="it broke")

        self._frames += STRIDE
        self._score += final_score * STRIDE / FRAMES
        is_over = self._frames >= (self._job.pause_at or FRAMES)
        is_paused = is_over and self._frames < FRAMES
        if is_over:
            self._save("stopped" if is_paused else "finished")
        return Report(self._frames, self._score, is_over, is_paused)

    def stop(self):
        self._is_stopped = True

    def close(self):
        pass

    def _save(self, status):
        folder = self._folder
        folder.checkpoints.mkdir(parents=True, exist_ok=True)
        (folder.checkpoints / f"{self._frames:015}.safetensors").write_text(json.dumps([self._frames, self._score]))
        folder.summary.write_text(json.dumps({"status": status, "score": self._score, "frames": self._frames}))
        has_ended_an_episode = self._frames - self._began_at >= self._episode_frames
        episode = json.dumps({"frames": self._frames, "score": self._score})
        folder.episodes.write_text(f"{episode}\n" if has_ended_an_episode else "")


def run_sweep(state, strategy, final_score=peak_at_a_thousandth, capacity=2, trust=False, episode_frames=STRIDE):
    """Run the strategy to its end, and return the jobs that were started."""
    jobs = []
    placement = Placement(lambda: Formula(final_score, jobs, episode_frames), lambda: capacity)
    Scheduler(state, strategy, placement, TrialOptions(Config(frames=FRAMES), "cpu", trust)).run()
    return jobs


def stored_trials(folder):
    path = folder / "sweep.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []
