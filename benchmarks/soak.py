"""Trains for half an hour while processes are killed, paused and cut off, training diverges and the disk fills.

    python benchmarks/soak.py --seed 1
    python benchmarks/soak.py --task cartpole --minutes 10  # with outliers too, which bytes cannot hold

The seed fixes the order and the timing of the faults. The learner is not ended in the last quarter, nor in the
last 4½ minutes, so that one process lives long enough to show a leak. It exits 1 if any check fails.
"""

import contextlib
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from lib.common import make_parser, read_lines
from lib.scoring import score_run
from lib.soak_faults import CHECKPOINT_EVERY, Soak
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TASKS = {"pong": ("Pong", 18), "cartpole": ("lib.soak_parts:cartpole", 450)}  # The env, and the score to reach.
MAX_MEMORY_GROWTH = 0.1

LEARNER_KILLS = [Soak.kill_learner, Soak.kill_learner_as_it_saves, Soak.signal_learner_as_it_saves, Soak.fill_disk]
OTHER_FAULTS = [
    Soak.kill_host,
    Soak.kill_actor,
    Soak.pause_learner,
    Soak.pause_host,
    Soak.pause_actor,
    Soak.cut_off_host,
    Soak.cut_off_learner,
    Soak.diverge,
]

Fault = Callable[[Soak], None]
Verdict = tuple[bool, str]  # Whether a check holds, and what was found.


def shuffled_for_ever(faults: list[Fault], generator: random.Random) -> Iterator[Fault]:
    while True:
        yield from generator.sample(faults, len(faults))


def cause_faults(soak: Soak, faults: list[Fault], seed: int, minutes: float) -> Counter:
    """Return how often each fault was caused."""
    generator = random.Random(seed)
    order = shuffled_for_ever(faults, generator)
    kills_end = 60 * min(0.75 * minutes, minutes - 4.5)
    caused = Counter()
    began = time.monotonic()
    while time.monotonic() - began < 60 * minutes:
        fault = next(order)
        if fault in LEARNER_KILLS and time.monotonic() - began >= kills_end:
            continue
        soak.watch(generator.uniform(10, 50) * min(1, minutes / 30) ** 2)
        print(f"{time.monotonic() - began:5.0f} s  {fault.__name__}", file=sys.stderr, flush=True)
        fault(soak)
        caused[fault.__name__] += 1
    return caused


def judge_scores(soak: Soak, goal: float) -> Iterator[Verdict]:
    fresh = score_run(soak.run, episodes=10, greedy=False, best=True, max_steps=27_000)
    claimed = soak.best_scores
    claim = f"{claimed[-1]:.4g}" if claimed else "nothing"
    yield fresh.mean >= goal, f"the best checkpoint claims {claim}, and scores {fresh.mean:.4g}"
    if claimed:
        yield claimed == sorted(claimed), "no best checkpoint gave way to one that was measured as worse"
    else:
        print("not checked: whether the best checkpoint only improves, because none was evaluated")
    last = read_lines(soak.run / "metrics.jsonl")[-1]
    yield (last["score"] or 0) >= goal, f"score {last['score']} at {last['frames'] / 1e6:.2f}M frames"


def judge_saving(soak: Soak) -> Iterator[Verdict]:
    for outcomes, text in [
        (soak.saved_on_signal, "signals during a save ended saved"),
        (soak.survived_full_disk, "full disks ended clearly, the checkpoint kept"),
        (list(soak.sound_checkpoints.values()), "checkpoints sound"),
    ]:
        yield bool(outcomes) and all(outcomes), f"{sum(outcomes)} of {len(outcomes)} {text}"
    kills = len(soak.seconds_lost)
    yield soak.torn_saves > 0, f"{soak.torn_saves} of {kills} kills of the learner left a save unfinished"
    worst = max(soak.seconds_lost, default=0)
    yield worst <= CHECKPOINT_EVERY, f"at most {worst:.1f} s lost to a kill, with a save every {CHECKPOINT_EVERY} s"
    yield not soak.bad_resumes, f"{soak.bad_resumes} starts did not go on from the newest checkpoint"


def judge_logs(soak: Soak, caused: Counter) -> Iterator[Verdict]:
    log = soak.log.read_text()
    for fault, message in [("diverge", "training has diverged"), ("show_outlier", "sent an observation of")]:
        yield log.count(message) == caused[fault], f"{log.count(message)} of {caused[fault]} × {fault} announced"

    events = EventAccumulator(str(soak.run / "tensorboard"), size_guidance={"scalars": 0}, purge_orphaned_data=False)
    series = []
    for tag in events.Reload().Tags()["scalars"]:
        series.append([point.step for point in events.Scalars(tag)])
    for name in ("metrics.jsonl", "episodes.jsonl"):
        lines = read_lines(soak.run / name)
        series.append([line["frames"] for line in lines])
        series.append([line["seconds"] for line in lines])
    yield all(values == sorted(values) for values in series), f"{len(series)} series in order"


def judge_processes(soak: Soak) -> Iterator[Verdict]:
    long_lived = {process: sizes for process, sizes in soak.memory.items() if len(sizes) >= 120}
    yield soak.learner in long_lived, f"the last learner's memory was read {len(soak.memory[soak.learner])} times"
    for process, sizes in long_lived.items():
        first = statistics.median(sizes[:30])
        last = statistics.median(sizes[-30:])
        text = f"`{soak.commands[process]}` went from {first / 1e6:.1f} to {last / 1e6:.1f} MB in {len(sizes)} readings"
        yield last <= first * (1 + MAX_MEMORY_GROWTH), text
    yield not soak.orphans, f"{len(soak.orphans)} orphans of {len(soak.memory)} processes"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--task", choices=TASKS, default="pong")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--folder", type=Path, default=Path("runs/soak"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    env, goal = TASKS[options.task]
    faults = LEARNER_KILLS + OTHER_FAULTS
    if options.task == "cartpole":
        faults.append(Soak.show_outlier)

    with contextlib.closing(Soak(options.folder, options.seed, env)) as soak:
        caused = cause_faults(soak, faults, options.seed, options.minutes)
        soak.finish()
    print(f"{caused.total()} faults: {dict(caused)}")
    verdicts = [*judge_scores(soak, goal), *judge_saving(soak), *judge_logs(soak, caused), *judge_processes(soak)]
    for holds, text in verdicts:
        print(f"{'holds' if holds else 'FAILS'}: {text}")
    sys.exit(not all(holds for holds, _ in verdicts))


if __name__ == "__main__":
    main()
