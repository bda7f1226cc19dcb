"""Runs a search's trials, as many at once as there is room for."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import tomli_w

from impala.checkpoints.folder import RunFolder
from impala.config.units import parse_count
from impala.sweep.runner import News, RayRunner, Runner
from impala.sweep.search import Grid, Tpe
from impala.sweep.state import Book, Trial
from impala.system import timeouts
from impala.system.processes import StopSignals
from impala.system.text import one_line

log = logging.getLogger(__name__)

_TICK = 0.2  # Seconds.
_TENTHS = 10

Start = Callable[[str, str], Runner | RayRunner]  # From a config and a folder.


def run_trials(book: Book, search: Grid | Tpe, start: Start, room: Callable[[], int], frames: int) -> None:
    """`frames` are a trial's, unless it has its own."""
    waiting: list[Trial] = []
    points: list[list[Trial]] = []  # Under way.
    running: dict[str, tuple[Trial, Runner | RayRunner]] = {}
    pruned: set[str] = set()
    said_at = time.monotonic()
    with StopSignals() as stop:
        try:
            while not stop.received():
                while len(running) + len(waiting) < room() and (point := search.ask()):
                    points.append(point)
                    for trial in (trial for trial in point if not trial.is_done):
                        trial.status = "waiting"
                        waiting.append(trial)
                while waiting and len(running) < room():
                    (trial := waiting.pop(0)).status, trial.error = "running", None
                    running[trial.run] = trial, start(tomli_w.dumps(book.layer(trial)), trial.run)
                    book.save()
                if not running:
                    return
                time.sleep(_TICK)
                for trial, runner in list(running.values()):
                    _note(trial, news := runner.news(), parse_count(trial.settings.get("frames", frames)))
                    if news.code is not None:
                        running.pop(trial.run)[1].close()
                        _conclude(trial, news.code, trial.run in pruned)
                        book.save()
                for point in list(points):
                    if not any(trial.status in ("waiting", "running") for trial in point):
                        points.remove(point)
                        search.tell(point)
                    elif point[0].run not in pruned and search.is_hopeless(point):
                        pruned.update(trial.run for trial in point)
                        for trial in (trial for trial in point if trial.run in running):
                            running[trial.run][1].stop()
                if time.monotonic() > said_at + timeouts.PLAIN_LINE_EVERY:
                    said_at = time.monotonic()
                    log_progress(book, search.total)
        finally:
            for trial, runner in running.values():
                runner.stop()
                trial.status = "interrupted"
            for _, runner in running.values():
                runner.close()
            book.save()


def describe(trial: Trial) -> str:
    return one_line(" ".join(f"{key}={value}" for key, value in trial.settings.items()))


def log_progress(book: Book, total: int) -> None:
    counts = Counter(trial.status for trial in book.trials)
    ended = sum(count for status, count in counts.items() if status not in ("waiting", "running", "interrupted"))
    now = (f"{Path(t.run).name} at {10 * len(t.curve)}%" for t in book.trials if t.status == "running")
    best = max((trial.score for trial in book.trials if trial.score is not None), default=None)
    so_far = "" if best is None else f"; the highest score is {best:.4g}"
    log.info("%d of %d trials have ended%s; running: %.200s", ended, total, so_far, ", ".join(now))


def _note(trial: Trial, news: News, frames: int) -> None:
    trial.score = trial.score if news.score is None else news.score
    trial.curve += [news.score] * (min(_TENTHS, _TENTHS * news.frames // frames) - len(trial.curve))


def _conclude(trial: Trial, code: int, is_pruned: bool) -> None:
    name = Path(trial.run).name
    if code == 0:
        summary = json.loads(RunFolder(Path(trial.run)).summary.read_bytes())
        trial.status, trial.score = summary["status"], summary["score"]
        trial.curve += [trial.score] * (_TENTHS - len(trial.curve))
    elif is_pruned:
        trial.status = "pruned"
    else:
        said = Path(f"{trial.run}.log").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        trial.status, trial.score = "failed", None
        trial.error = f"killed by signal {-code}" if code < 0 else said.removeprefix("error: ")[:500]
        log.warning("trial %s (%s) has failed: %s; see %s.log", name, describe(trial), trial.error, trial.run)
        return
    score = "no score" if trial.score is None else f"score {trial.score:.4g}"
    log.info("trial %s (%s, seed %d) is %s: %s", name, describe(trial), trial.seed, trial.status, score)
