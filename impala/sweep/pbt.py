"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846), by Ray Tune.

Each member trains in its own run folder, in stages. What Tune moves between members is the newest checkpoint, with
the list of the stages that led to it. The folders are all that a restart needs.
"""

import contextlib
import json
import logging
import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import checkpoint_paths
from impala.config.defaults import Layer
from impala.errors import UsageError
from impala.launch.learner import train_with_actors
from impala.launch.session import Request
from impala.sweep.scheduler import describe
from impala.sweep.space import Axis, Settings, checked_value, laid_over
from impala.sweep.state import Ancestor, Book, Trial
from impala.system.console import logging_to_stderr
from impala.system.processes import interrupt, on_stop_signals

log = logging.getLogger(__name__)

STAGES = 20
_FACTORS, _LEAPS = (2.0, 0.5), (0.1, 1, 1, 1, 10)
_NEAR_ONE = "loss.discount", "loss.lam"  # What is scaled is their distance from 1.
_WEIGHTS, _LINEAGE = "weights.safetensors", "lineage.json"
_LINEAGES = TypeAdapter(list[Ancestor])
_NO_SCORE = -1e30


def train_population(book: Book, axes: list[Axis], frames: int, device: str) -> None:
    members = [trial for trial in book.trials if not trial.is_done]
    if not members:
        return
    for trial in members:
        trial.settings = lineage[-1].settings if (lineage := _lineage_on_disk(trial)) else trial.settings
    # A number is scaled, and may leave the values that it began among. Anything else moves to its neighbour.
    mutations: dict[str, Any] = {
        axis.key: tune.uniform(0, 1) if axis.is_range or _is_amount(axis.values) else axis.values for axis in axes
    }
    base, firsts = book.base, _turned(members[0].settings)

    def explore(config: Settings) -> Settings:
        """Far from good values small steps show no gain, so some leap. A value that a run would refuse goes back."""
        for key in (key for key, mutation in mutations.items() if not isinstance(mutation, list)):
            config[key] = type(config[key])(config[key] * random.choice(_LEAPS))
        return config | {key: firsts[key] for key, value in _turned(config).items() if not _is_valid(key, value, base)}

    scheduler = PopulationBasedTraining(
        time_attr="turn",
        metric="score",
        mode="max",
        perturbation_interval=1,
        hyperparam_mutations=mutations,
        quantile_fraction=0.5,
        resample_probability=0,
        perturbation_factors=_FACTORS,
        custom_explore_fn=explore,
        log_config=False,
        synch=True,
    )
    starts = [_turned(trial.settings) for trial in members]
    scratch = book.folder / "tune"
    shutil.rmtree(scratch, ignore_errors=True)
    population = {
        "members": [trial.model_dump() for trial in members],
        "base": base,
        "frames": frames,
        "device": device,
    }
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(_Member, **population), {"cpu": 1, "gpu": int(device == "cuda")}),
        param_space=starts[0],
        tune_config=tune.TuneConfig(
            search_alg=tune.search.BasicVariantGenerator(points_to_evaluate=starts),
            num_samples=len(members),
            scheduler=scheduler,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=scratch.name, storage_path=str(book.folder), verbose=0, callbacks=[_Scribe(book, members)]
        ),
    )
    try:
        with on_stop_signals(interrupt):
            tuner.fit()
    finally:
        for trial in (trial for trial in members if trial.status in ("running", "waiting")):
            trial.status = "interrupted"
        book.save()
        shutil.rmtree(scratch, ignore_errors=True)


class _Member(tune.Trainable):
    _population: dict[str, Any]

    def setup(self, config: Settings, **population: Any) -> None:
        self._population = population or self._population
        self._source: tempfile.TemporaryDirectory[str] | None = None
        self._lineage: list[Ancestor] | None = None
        self._turn = 0  # Stages since this start, which is what Tune counts.

    def reset_config(self, new_config: Settings) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        trial, frames = self._trial, self._population["frames"]
        lineage = _lineage_on_disk(trial) if self._lineage is None else self._lineage
        began = lineage[-1].frames if lineage else 0
        stage, settings = len(lineage) + 1, _turned(self.config)
        source = str(Path(self._source.name, _WEIGHTS)) if self._source else None
        request = Request(
            laid_over(self._population["base"], settings | {"seed": trial.seed}),
            Path(trial.run),
            self._population["device"],
            time.monotonic(),
            resume_from=source if lineage and lineage[-1].run != trial.run else None,
            pause_at=max(began + 1, -(-stage * frames // STAGES)),
        )
        Path(trial.run).parent.mkdir(exist_ok=True)
        _note_lineage(trial, [*lineage, Ancestor(run=trial.run, frames=began, settings=settings, score=None)])
        with Path(f"{trial.run}.log").open("a") as file, contextlib.redirect_stderr(file), logging_to_stderr():
            summary = train_with_actors(request, 1, serial=True)
        shutil.rmtree(RunFolder(Path(trial.run)).superseded, ignore_errors=True)  # The weights that were given up.
        score = _stage_score(RunFolder(Path(trial.run)), began, summary)
        self._lineage = [*lineage, Ancestor(run=trial.run, frames=summary["frames"], settings=settings, score=score)]
        self._turn += 1
        _note_lineage(trial, self._lineage)
        result = {"lineage": _LINEAGES.dump_json(self._lineage).decode(), "last": summary["score"], "turn": self._turn}
        ending = {"done": summary["status"] != "stopped", "status": summary["status"]}
        return result | ending | {"stage": stage, "score": _NO_SCORE if score is None else score}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        shutil.copy(checkpoint_paths(RunFolder(Path(self._trial.run)))[-1], Path(checkpoint_dir, _WEIGHTS))
        Path(checkpoint_dir, _LINEAGE).write_bytes(_LINEAGES.dump_json(self._lineage or []))
        Path(checkpoint_dir, "turn").write_text(str(self._turn))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._source = tempfile.TemporaryDirectory()  # Tune's own is gone by the next step.
        shutil.copy(Path(checkpoint, _WEIGHTS), self._source.name)
        self._lineage = _LINEAGES.validate_json(Path(checkpoint, _LINEAGE).read_bytes())
        self._turn = int(Path(checkpoint, "turn").read_text())

    @property
    def _trial(self) -> Trial:
        return Trial(**self._population["members"][_number(self.trial_id)])


class _Scribe(tune.Callback):
    def __init__(self, book: Book, members: list[Trial]) -> None:
        self._book, self._members = book, members

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        member = self._members[_number(trial.trial_id)]
        member.lineage = lineage = _LINEAGES.validate_json(result["lineage"])
        member.settings, member.score = lineage[-1].settings, result["last"]
        member.status = result["status"] if result["done"] else "running"
        self._book.save()
        copied = f", from {Path(lineage[-2].run).name}" if lineage[1:] and lineage[-2].run != member.run else ""
        score = "no score" if member.score is None else f"score {member.score:.4g}"
        name, stage = Path(member.run).name, result["stage"]
        log.info("stage %d of %d: trial %s%s (%s) has %s", stage, STAGES, name, copied, describe(member), score)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        member = self._members[_number(trial.trial_id)]
        member.status, member.score = "failed", None
        member.error = str(trial.get_error()).strip().rpartition("\n")[2][:500]
        log.warning("trial %s has failed: %s", Path(member.run).name, member.error)


def _note_lineage(trial: Trial, lineage: list[Ancestor]) -> None:
    """Before a stage as well as after, for sweep.json hears of one only once it has ended."""
    (partial := Path(f"{trial.run}.partial")).write_bytes(_LINEAGES.dump_json(lineage))
    partial.replace(f"{trial.run}.{_LINEAGE}")


def _lineage_on_disk(trial: Trial) -> list[Ancestor]:
    """A stage that was cut short reaches as far as its last checkpoint."""
    saved = checkpoint_paths(RunFolder(Path(trial.run)))
    if not saved:
        return []
    *earlier, last = _LINEAGES.validate_json(Path(f"{trial.run}.{_LINEAGE}").read_bytes())
    last.frames = int(saved[-1].stem)
    return earlier if earlier and last.frames <= earlier[-1].frames else [*earlier, last]


def _number(trial_id: str) -> int:
    return int(trial_id.rpartition("_")[2])


def _turned(settings: Settings) -> Settings:
    """Between a run's settings and those that Tune scales; it is its own inverse."""
    tidy = {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in settings.items()}
    return {key: round(1 - value, 9) if key in _NEAR_ONE else value for key, value in tidy.items()}


def _is_amount(values: list[Any]) -> bool:
    return all(isinstance(value, float) for value in values)


def _is_valid(key: str, value: Any, base: Layer) -> bool:
    with contextlib.suppress(UsageError):
        checked_value(key, value, base)
        return True
    return False


def _stage_score(folder: RunFolder, began: int, summary: dict[str, Any]) -> float | None:
    """The mean of all the stage's episodes, if they are more than a score's window: selection on 20 would be luck."""
    with folder.episodes.open("rb") as file:
        file.seek(max(0, folder.episodes.stat().st_size - 2**20))
        episodes = [json.loads(line) for line in file.readlines()[1:]]
    scores = [episode["score"] for episode in episodes if episode["frames"] > began]
    return fmean(scores) if len(scores) > 20 and "tasks" not in summary else summary["score"]
