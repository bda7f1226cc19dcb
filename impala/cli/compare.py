"""`impala compare`."""

import argparse
import logging
from typing import Any

from pydantic_core import to_json
from rich.table import Column, Table
from rich.text import Text

from impala.cli.tables import interval_text, print_table, score_text, writing
from impala.compare.comparison import Comparison, compare
from impala.compare.files import draw, write_csv
from impala.compare.results import read_results
from impala.system.plugins import require
from impala.system.text import one_line, user_path

log = logging.getLogger(__name__)

_PRINTED_RIVALS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=user_path,
        metavar="RUN_OR_SWEEP",
        help="Folders of runs or sweeps. Runs that differ only in their seeds and envs make one group.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--out", type=user_path, metavar="FILE.png", help="Draw the intervals, as PNG, PDF or SVG.")
    parser.add_argument("--csv", type=user_path, metavar="FILE", help="Write a row for each run.")


def run(options: argparse.Namespace) -> None:
    require("compare", "scipy", load=False)
    if options.out:
        require("compare", "matplotlib", load=False)
    results, cautions = read_results(options.runs)
    for caution in cautions:
        log.warning("%s", one_line(caution))
    comparison = compare(results)
    for caution in comparison.cautions:
        log.warning("%s", one_line(caution))

    for path, write in ((options.out, draw), (options.csv, write_csv)):
        if path:
            with writing(path):
                write(comparison, path)
            log.info("wrote %s", path)
    if options.json:
        record = _as_record(comparison) | {"cautions": cautions + comparison.cautions}
        print(to_json(record, indent=2, ensure_ascii=True, inf_nan_mode="strings").decode())
    else:
        _print_comparison(comparison)


def _as_record(comparison: Comparison) -> dict[str, Any]:
    groups = []
    for standing in comparison.standings:
        group = {
            "settings": standing.group.settings,
            "runs": len(standing.group.results),
            "iqm": standing.iqm,
            "interval": list(standing.interval or (None, None)),
            "beats": comparison.chances(standing),
        }
        groups.append(group)
    return {"groups": groups, "scale": comparison.scale.name, "envs": list(comparison.scale.ranges)}


def _print_comparison(comparison: Comparison) -> None:
    standings = comparison.standings
    rivals = min(len(standings), _PRINTED_RIVALS) if len(standings) > 1 else 0
    headings = ["rank", "IQM", "95% interval", "runs", *(f"beats {place}" for place in range(1, rivals + 1))]
    columns = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    table = Table(*columns, Column("settings", overflow="fold"), box=None, pad_edge=False)
    for place, standing in enumerate(standings):
        chances = comparison.chances(standing)[:rivals]
        table.add_row(
            str(place + 1),
            score_text(standing.iqm),
            interval_text(standing.interval),
            str(len(standing.group.results)),
            *("-" if rival == place else f"{chance:.0%}" for rival, chance in enumerate(chances)),
            Text(standing.group.label),
        )
    print(one_line(comparison.scale.name))
    print_table(table)
