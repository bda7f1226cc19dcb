"""`impala status`."""

import argparse
import time
from collections import Counter

from pydantic import ValidationError
from rich.table import Table
from rich.text import Text

from impala.checkpoints.folder import RunFolder
from impala.cli.tables import number, print_human, print_table, print_tasks
from impala.config.units import format_count, format_duration
from impala.errors import UsageError
from impala.stats import Status
from impala.system import timeouts
from impala.system.text import printable, user_path

_MAX_ROWS = 40  # Those in trouble come first.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=user_path, metavar="RUN", help="The run folder.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> None:
    status = _read(RunFolder(options.run))
    if options.json:
        print(status.model_dump_json(indent=2, ensure_ascii=True))
        return

    rate = f"{status.frames_per_second:,.0f} frames/s"
    print(f"{status.state}: {format_count(status.frames)} frames, {rate}, score {number(status.score, '.4g')}")
    table = Table("actor", "state", box=None, pad_edge=False)
    for heading in ("frames/s", "lag", "score", "restarts"):
        table.add_column(heading, justify="right")
    shown = status.actors
    if len(shown) > _MAX_ROWS:
        shown = sorted(shown, key=lambda actor: actor.state in ("acting", "waiting"))[:_MAX_ROWS]
    for actor in shown:
        metrics = f"{actor.frames_per_second:,.0f}", number(actor.lag, ".1f"), number(actor.score, ".4g")
        table.add_row(Text(printable(actor.name)), actor.state, *metrics, str(actor.restarts))
    print_table(table)
    if len(shown) < len(status.actors):
        states = Counter(actor.state for actor in status.actors)
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        print(f"{len(status.actors)} actors in all: {counts}; --json lists each")
    if status.tasks:
        print_tasks(
            {name: (format_count(task.frames), task.score, task.human) for name, task in status.tasks.items()}, "frames"
        )
        print_human(status.human_median, status.human_capped_mean)
    print(f"the learner waits {status.learner_wait:.0%} of its time, and actors {status.actor_wait:.0%} of theirs")
    print(printable(f"bottleneck: {status.bottleneck}; {status.advice}"))
    if status.health:
        print(printable(f"unwell: {status.health}"))
    if status.refused:
        print(printable("refused: " + ", ".join(f"{count} {cause}" for cause, count in status.refused.items())))
    if status.dropped_unrolls:
        print(f"dropped: {status.dropped_unrolls} unrolls that were later than --fleet.max-lag")


def _read(folder: RunFolder) -> Status:
    try:
        status = Status.model_validate_json(folder.status.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {folder.status}: {error.strerror}; name a run that has started") from None
    except ValidationError:
        raise UsageError(f"{folder.status} is damaged; a running learner rewrites it within seconds") from None
    if status.state == "running" and (age := time.time() - status.time) > timeouts.STALE_AFTER:
        status.state, status.bottleneck = "not responding", "learner"
        status.advice = f"it last reported {format_duration(age)} ago, so it is paused, stuck or dead; start it again"
        status.frames_per_second = 0.0
        for actor in status.actors:
            actor.frames_per_second = 0.0
    return status
