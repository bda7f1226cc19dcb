"""The options that `train` and `learner` share. Their flags come from the config classes."""

import argparse
import contextlib
from typing import Any

from impala.algorithms.registry import ALGORITHMS, find_algorithm
from impala.build.resolve import usual_choice
from impala.cli.arguments import add_env_arg_option, read_env_args
from impala.config.defaults import Layer, merge
from impala.config.layers import preset_layer, read_layer
from impala.config.schema import Config, Section
from impala.config.units import format_count, format_duration
from impala.errors import UsageError
from impala.launch.session import Request, Summary
from impala.system.text import one_line, user_path


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS]"
    parser.epilog = "The defaults shown are IMPALA's for Atari. Later wins: preset, --config, flags."
    parser.add_argument("--run", type=user_path, metavar="DIR", help="The run folder; an existing run resumes.")
    back = "Go on from the run's best checkpoint, or from this file. Its later history is set aside."
    parser.add_argument("--resume-from", metavar="best|FILE", help=back)
    parser.add_argument("--preset", metavar="NAME", help="Start from a preset; see `impala presets`.")
    parser.add_argument("--config", type=user_path, metavar="FILE", help="A TOML file of settings.")
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda", help="Where the learner computes.")
    add_env_arg_option(parser)

    added, groups, usual = set(), {}, ALGORITHMS[Config().algo].defaults["atari"]
    for table, section in sections():
        if table not in groups:
            groups[table] = parser.add_argument_group(f"[{table}]" if table else "settings")
        for name, field in section.model_fields.items():
            key = f"{table}.{name}" if table else name
            if key in added or isinstance(field.default, Section | dict):
                continue
            added.add(key)
            switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
            switch |= {"action": "append"} if isinstance(field.default, list) else {}
            default = usual.get(table, {}).get(name, field.default)
            text = f"{field.description} Default: {str(default).lower() if switch else default}."
            flag = "--" + key.replace("_", "-")
            groups[table].add_argument(flag, dest=key, metavar="X", help=text.replace("%", "%%"), **switch)


def sections() -> list[tuple[str, type[Section]]]:
    """List each table of a config file with its class. The top level has no name."""
    tables = [(name, type(f.default)) for name, f in Config.model_fields.items() if isinstance(f.default, Section)]
    return [("", Config), *tables, *(("loss", algorithm.Settings) for algorithm in ALGORITHMS.values())]


def read_request(options: argparse.Namespace) -> Request:
    preset = preset_layer(options.preset) if options.preset else {}
    own = merge(read_layer(options.config) if options.config else {}, _flags(options))
    if "loss" in preset and "algo" in own:
        # A preset is written for one algorithm, and no flag could remove the settings that another lacks.
        with contextlib.suppress(UsageError):  # An unknown one is reported with the other mistakes.
            known = find_algorithm(usual_choice(own["algo"])).Settings.model_fields
            preset["loss"] = {key: value for key, value in preset["loss"].items() if key in known}
    request = Request(merge(preset, own), options.run, options.device, options.began, options.resume_from)
    return request._replace(learners=getattr(options, "learners", 1))


def print_result(summary: Summary) -> None:
    score = "no score yet" if summary["score"] is None else f"score {summary['score']:.4g}"
    spent = f"{format_count(summary['frames'])} frames in {format_duration(summary['seconds'])}"
    with contextlib.suppress(OSError):  # The terminal may have closed since the start.
        print(one_line(f"{summary['status']}: {score} after {spent}; the run is in {summary['run']}"))


def _flags(options: argparse.Namespace) -> Layer:
    layer: Layer = {}
    for dest, value in vars(options).items():
        if ("." in dest or dest in Config.model_fields) and value is not None:
            table, _, name = dest.rpartition(".")
            (layer.setdefault(table, {}) if table else layer)[name] = value
    return layer | ({"env_args": read_env_args(options.env_arg)} if options.env_arg else {})
