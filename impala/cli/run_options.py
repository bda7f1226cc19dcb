"""The options that `train`, `learner`, `sweep` and `check` share. Each setting's flag comes from its config class."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from impala.algorithms.registry import ALGORITHMS, find_algorithm
from impala.build.resolve import usual_choice
from impala.checkpoints.migrations.config import retired_in_use, warn_of_retired, without_retired
from impala.cli.arguments import add_env_arg_option, add_trust_option, read_env_args
from impala.config.defaults import Layer, flatten, merge
from impala.config.layers import preset_layer, read_layer
from impala.config.schema import Config, Section
from impala.config.units import format_count, format_duration, format_score
from impala.errors import UsageError
from impala.launch.session import Request
from impala.run.summary import Summary
from impala.system.text import one_line, user_path
from impala.wire.address import Address

_USUAL_METRICS_PORT = 9464  # It is far from the actors' port, because further learners take the ports after that one.


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS]"
    parser.epilog = "The defaults shown are IMPALA's for Atari. Flags override --config, which overrides --preset."
    parser.add_argument("--run", type=user_path, metavar="DIR", help="The run folder. An existing run resumes.")
    parser.add_argument(
        "--resume-from",
        metavar="best|FILE",
        help="Go on from the run's best checkpoint, or from this file. The run's later history is set aside.",
    )
    parser.add_argument("--preset", metavar="NAME", help="Start from a preset; see `impala presets`.")
    parser.add_argument("--config", type=user_path, metavar="FILE", help="A TOML file of settings.")
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda", help="Where the learner computes.")
    add_env_arg_option(parser)
    add_trust_option(parser)
    _add_setting_flags(parser)


def add_prometheus_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prometheus",
        metavar="HOST:PORT",
        help=f"Serve /metrics for Prometheus here, such as 127.0.0.1:{_USUAL_METRICS_PORT}. Reading it needs no token.",
    )


def sections() -> list[tuple[str, type[Section]]]:
    """List each table of a config file with its class. The top level has no name, and [loss] has several classes."""
    found: list[tuple[str, type[Section]]] = [("", Config)]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            found.append((name, type(field.default)))
    for algorithm in ALGORITHMS.values():
        found.append(("loss", algorithm.Settings))
    return found


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    tables: dict[str, dict[str, FieldInfo]] = {}
    for table, section in sections():
        fields = tables.setdefault(table, {})
        for name, field in section.model_fields.items():
            if not isinstance(field.default, Section | dict):
                fields.setdefault(name, field)  # Where algorithms share a setting, the first describes it.

    atari_defaults = flatten(ALGORITHMS[Config().algo].defaults["atari"])
    for table, fields in tables.items():
        group = parser.add_argument_group(f"[{table}]" if table else "settings")
        for name, field in fields.items():
            key = f"{table}.{name}" if table else name
            flag = "--" + key.replace("_", "-")
            group.add_argument(flag, dest=key, **_flag_options(field, atari_defaults.get(key, field.default)))


def _flag_options(field: FieldInfo, default: object) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` for a setting."""
    options: dict[str, Any] = {"metavar": "X"}
    if field.annotation is bool:
        options.update(nargs="?", const="true")
        default = str(default).lower()
    elif isinstance(field.default, list):
        options.update(action="append")
    options["help"] = f"{field.description} Default: {default}.".replace("%", "%%")
    return options


def read_request(options: argparse.Namespace) -> Request:
    """Merge the preset, the config file and the flags into what the user asks of a run."""
    preset = {} if options.preset is None else preset_layer(options.preset)
    config_file = {} if options.config is None else _read_config_file(options.config)
    settings = merge(config_file, _flags_as_layer(options))
    if "algo" in settings:
        preset = _for_algorithm(preset, settings["algo"])
    prometheus = getattr(options, "prometheus", None)
    return Request(
        settings=merge(preset, settings),
        run=options.run,
        device=options.device,
        began=options.began,
        resume_from=options.resume_from,
        learners=getattr(options, "learners", 1),
        trust=options.trust,
        prometheus=None if prometheus is None else Address.parse(prometheus, 0, _USUAL_METRICS_PORT),
    )


def _read_config_file(path: Path) -> Layer:
    """Refuse a file that sets nothing. It was probably not saved, and the run would train on the defaults instead."""
    layer = read_layer(path)
    if not flatten(layer):
        raise UsageError(f"the config file {path} has no settings in it; add some, or leave out --config")
    warn_of_retired(path, retired_in_use(layer))
    return without_retired(layer)


def _flags_as_layer(options: argparse.Namespace) -> Layer:
    layer: Layer = {}
    for key, value in vars(options).items():
        if value is None:
            continue
        table, _, name = key.rpartition(".")
        if table:
            layer.setdefault(table, {})[name] = value
        elif name in Config.model_fields:
            layer[name] = value

    if options.env_arg:
        layer["env_args"] = read_env_args(options.env_arg)
    return layer


def _for_algorithm(preset: Layer, algo: object) -> Layer:
    """Drop a preset's loss settings that `algo` lacks. A preset is for one algorithm, and no flag could remove them."""
    if "loss" not in preset:
        return preset
    try:
        known = find_algorithm(usual_choice(algo)).Settings.model_fields
    except UsageError:  # An unknown algorithm is reported later, with the other mistakes.
        return preset
    return preset | {"loss": {key: value for key, value in preset["loss"].items() if key in known}}


def print_result(summary: Summary) -> None:
    """Print the line that says how a run ended, and why."""
    number = summary["score"]
    if summary["status"] == "solved" and summary.get("own_score") is not None:
        number = summary["own_score"]  # It is what passed. The training score may have dipped since.
    score = "no score yet" if number is None else f"score {format_score(number)}"
    spent = f"{format_count(summary['frames'])} frames in {format_duration(summary['seconds'])}"
    parts = [f"{summary['status']}: {score} after {spent}"]
    if summary.get("reason"):
        parts.append(summary["reason"])
    parts.append(f"the run is in {summary['run']}")
    with contextlib.suppress(OSError):  # The terminal may have closed since the start.
        print(one_line("; ".join(parts)))
