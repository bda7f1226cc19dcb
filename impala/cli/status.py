"""`impala status` shows a run's status, from its folder or from its learner."""

import argparse
import os
import time
from collections import Counter

from pydantic import ValidationError
from rich.table import Table
from rich.text import Text

from impala.checkpoints.folder import RunFolder
from impala.cli.arguments import add_token_options
from impala.cli.tables import number, print_human, print_table, print_tasks, score_text
from impala.config.units import format_count, format_duration
from impala.errors import UsageError
from impala.stats import ActorStatus, Status
from impala.system import timeouts
from impala.system.processes import TOKEN_VARIABLE
from impala.system.text import printable, user_path
from impala.wire.address import Address
from impala.wire.keys import default_token_path, read_token, token_from_environment
from impala.wire.status import request_status

_MAX_ROWS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("run", nargs="?", type=user_path, metavar="RUN", help="The run folder.")
    source.add_argument(
        "--connect",
        default=os.environ.get("IMPALA_CONNECT"),
        metavar="HOST:PORT",
        help="Ask the `impala learner` that listens there instead. Or set IMPALA_CONNECT.",
    )
    add_token_options(parser, "With --connect, a copy of the learner's token. Default: your own token file.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> None:
    if options.run is not None:
        status = _read(RunFolder(options.run))
        age = time.time() - status.time
    elif options.connect:
        status, age = request_status(Address.parse(options.connect), _token(options))
    else:
        raise UsageError("name a run folder, or give --connect HOST:PORT")

    if status.state == "running" and age > timeouts.STALE_AFTER:
        status = _not_responding(status, age)
    elif status.state != "running":
        status = _ended(status)

    if options.json:
        print(status.model_dump_json(indent=2, ensure_ascii=True))
    elif status.state == "running":
        _print_running(status)
    else:
        _print_not_running(status)


def _token(options: argparse.Namespace) -> str | None:
    if options.insecure:
        return None
    if options.token_file:
        return read_token(options.token_file)
    token = token_from_environment()
    if token is not None:
        return token
    if not os.path.lexists(default_token_path()):
        raise UsageError(f"--connect needs the learner's token: give --token-file or {TOKEN_VARIABLE}, or --insecure")
    return read_token(default_token_path())


def _read(folder: RunFolder) -> Status:
    try:
        return Status.model_validate_json(folder.status.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {folder.status}: {error.strerror}; name a run that has started") from None
    except ValidationError:
        raise UsageError(f"{folder.status} is damaged; a running learner rewrites it within seconds") from None


def _not_responding(status: Status, age: float) -> Status:
    reason = f"it last reported {format_duration(age)} ago, so it is paused, stuck or dead; start it again"
    changes = {
        "state": "not responding",
        "reason": reason,
        "bottleneck": "learner",
        "advice": reason,
        "frames_per_second": 0.0,
        "actors": [actor.model_copy(update={"frames_per_second": 0.0}) for actor in status.actors],
    }
    return status.model_copy(update=changes)


def _ended(status: Status) -> Status:
    """Remove what was only true while the run went on."""
    actors = []
    for actor in status.actors:
        state = "failed" if actor.state == "failed" else "gone"
        actors.append(actor.model_copy(update={"alive": False, "state": state, "frames_per_second": 0.0}))
    return status.model_copy(update={"advice": "", "frames_per_second": 0.0, "actors": actors})


def _print_running(status: Status) -> None:
    if status.frames == 0 and status.steps_played:
        print(f"running: {format_count(status.steps_played)} steps played toward the first batch")
    else:
        rate = f"{status.frames_per_second:,.0f} frames/s"
        print(f"running: {format_count(status.frames)} frames, {rate}, {_scores(status)}")
    _print_actors(status.actors)
    _print_task_scores(status)
    print(f"the learner waits {status.learner_wait:.0%} of its time, and actors {status.actor_wait:.0%} of theirs")
    print(printable(f"bottleneck: {status.bottleneck}; {status.advice}"))
    _print_problems(status)


def _print_not_running(status: Status) -> None:
    """Print what happened, without rates or advice on speed, because those describe a run that is going on."""
    line = f"{status.state}: {format_count(status.frames)} frames, {_scores(status)}"
    if status.reason:
        line += f"; {status.reason}"
    print(printable(line))

    if status.actors:
        table = Table("actor", box=None, pad_edge=False)
        table.add_column("score", justify="right")
        table.add_column("restarts", justify="right")
        most_restarts_first = sorted(status.actors, key=lambda actor: -actor.restarts)
        for actor in most_restarts_first[:_MAX_ROWS]:
            table.add_row(Text(printable(actor.name)), score_text(actor.score), str(actor.restarts))
        print_table(table)
    if len(status.actors) > _MAX_ROWS:
        print(f"{len(status.actors)} actors in all; --json lists each")
    _print_task_scores(status)
    _print_problems(status)


def _scores(status: Status) -> str:
    parts = [f"score {number(status.score, '.4g')}"]
    for name, rate in (("success rate", status.success_rate), ("win rate", status.win_rate)):
        if rate is not None:
            parts.append(f"{name} {rate:.0%}")
    return ", ".join(parts)


def _print_actors(actors: list[ActorStatus]) -> None:
    shown = actors
    if len(actors) > _MAX_ROWS:
        in_trouble_first = sorted(actors, key=lambda actor: actor.state in ("acting", "waiting"))
        shown = in_trouble_first[:_MAX_ROWS]

    table = Table("actor", "state", box=None, pad_edge=False)
    for heading in ("frames/s", "lag", "score", "restarts"):
        table.add_column(heading, justify="right")
    for actor in shown:
        table.add_row(
            Text(printable(actor.name)),
            actor.state,
            f"{actor.frames_per_second:,.0f}",
            number(actor.lag, ".1f"),
            score_text(actor.score),
            str(actor.restarts),
        )
    print_table(table)

    if len(shown) < len(actors):
        states = Counter(actor.state for actor in actors)
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        print(f"{len(actors)} actors in all: {counts}; --json lists each")


def _print_task_scores(status: Status) -> None:
    if status.tasks:
        rows = {name: (format_count(task.frames), task.score, task.human) for name, task in status.tasks.items()}
        print_tasks(rows, "frames")
        print_human(status.human_median, status.human_capped_mean)


def _print_problems(status: Status) -> None:
    if status.health:
        print(printable(f"unwell: {status.health}"))
    if status.refused:
        causes = ", ".join(f"{count} {cause}" for cause, count in status.refused.items())
        print(printable(f"refused: {causes}"))
    if status.dropped_unrolls:
        print(f"dropped: {status.dropped_unrolls} unrolls that were later than --fleet.max-lag")
