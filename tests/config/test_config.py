import argparse
import codecs
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import impala
from impala.algorithms.impala import Impala
from impala.algorithms.registry import ALGORITHMS
from impala.build.resolve import resolve
from impala.cli.run_options import add_run_options, read_request, sections
from impala.config import defaults
from impala.config.defaults import DEFAULTS, as_stored, flatten
from impala.config.layers import (
    from_toml,
    parse_layer,
    parse_value,
    preset_layer,
    presets,
    read_layer,
    to_toml,
    validate,
)
from impala.config.units import parse_count, parse_duration
from impala.errors import UsageError
from impala.system.text import read_text
from tests.builders import toy
from tests.fixtures.record import RUN

TEXT = '# Réglages\nenv = "CartPole-v1"\nframes = 2e6\n\n[optim]\nlr = 0.5\n'
MEANING = {"env": "CartPole-v1", "frames": 2e6, "optim": {"lr": 0.5}}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("frames", "Frames").replace("optim", "OPTIM").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "mes réglages.toml").write_bytes(data)
    assert read_layer(path) == MEANING


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "0f1e2d3c4b5a6978" * 4, 'a = "€5 µ"', "# é\na=1", 'a = "£½ ™"\n', "seed = 1\x1a"])
def test_short_and_odd_files_are_not_taken_for_another_encoding(tmp_path, text, encoding):
    (path := tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(path, "file") == text.removesuffix("\x1a")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"frames = 20k", "line 1"),
        (b"a = " + b"[" * 5000, "nests deeper"),
        (b"a" + b".a" * 50 + b" = 1", "nests deeper"),
        ("seed =\xa01".encode(), "no-break"),
        (b"#" * 70_000, "64 KiB"),
        (b"seed = 1\nSEED = 2", "twice"),
        (b"\x81\x8d\xff", "not text"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, cause):
    (path := tmp_path / "bad.toml").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_layer(path)


@given(
    st.dictionaries(
        st.sampled_from([*impala.Config.model_fields, "fleet.envs", "optim.name", "x"]),
        st.sampled_from(["1", "-1", "1e99", "nan", "true", '"5k"', '""', "[]", "{a=1}", "1979-05-27", "9" * 5000]),
    )
)
def test_any_file_gives_a_config_or_a_clear_error(settings):
    text = "\n".join(f"{key} = {value}" for key, value in settings.items())
    try:
        config = validate(impala.Config, parse_layer(text, "file"))
    except UsageError as error:
        assert str(error)
    else:
        assert validate(impala.Config, parse_layer(to_toml(config), "file")) == config


@pytest.mark.parametrize(
    ("typed", "count"),
    [("10M", 10**7), ("2.5m", 2_500_000), ("20k", 20_000), (2e6, 2_000_000), ("2e6", 2_000_000), ("1,000", 1000)],
)
def test_counts(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize("typed", ["1.5", "1,5M", "-3", "lots", "1e999", "", float("inf")])
def test_what_is_no_count_is_refused(typed):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(typed)


@pytest.mark.parametrize(("typed", "seconds"), [(90, 90), ("15m", 900), ("2H", 7200), ("1h30m", 5400), ("0.5 s", 0.5)])
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(("typed", "value"), [("3", 3), ("False", False), ("[1, 2]", [1, 2]), ("4x4", "4x4"), ("", "")])
def test_env_arguments_are_toml_or_else_text(typed, value):
    assert parse_value(typed) == value and type(parse_value(typed)) is type(value)


def test_all_mistakes_come_at_once_and_nothing_is_created(cli, tmp_path):
    (tmp_path / "c.toml").write_text("frams = 5\n[loss]\ndiscount = 2\n[fleet]\nbatch = true")
    code, out, err = cli(
        "train", "--config", "c.toml", "--env", "CartPol-v1", "--optim.lr", "x", "--model.torso", "depp"
    )
    assert (code, out, len(err.splitlines())) == (2, "", 6)
    for hint in ("did you mean frames", "loss.discount = 2", "fleet.batch", "CartPole-v1", "optim.lr = 'x'", "deep"):
        assert hint in err
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["trian"], "did you mean train"),
        (["train", "--frams", "5"], "did you mean --frames"),
        (["train", "--preset", "nope"], "paper"),
        (["train", "--config", "missing.toml"], "missing.toml"),
        (["train", "--actors", "0"], "auto or from 1"),
        (["train", "--env-arg", "x"], "KEY=VALUE"),
        (["train", "--env-arg", "frameskip=2"], "--atari"),
        (["train", "--env", "CartPole-v1", "--env-arg", "colour=1"], "colour"),
        (["train", "--env", "CartPole-v1", "--model.torso", "deep"], "needs images"),
        (["train", "--env", "CartPole-v1", "--run", "/dev/null/x"], "cannot use"),
        (["train", "--env", "Pendulum-v1", "--algo", "sarsa"], "use --algo impala, "),
        (["train", "--env", "no_such_module:make"], "cannot import"),
        (["train", "--env", toy("Countr")], "did you mean Counter"),
        (["train", "--env", toy("not_an_env")], "gymnasium.Env"),
        (["train", "--fleet.unroll", "4096", "--fleet.envs", "99"], "limit"),
        (["learner", "--listen", "localhost:99999"], "65535"),
        (["actor", "--connect", "47000"], "HOST:PORT"),
        (["train", "--env", toy("Faulty"), "--env-arg", "fault=dependency"], "not installed here"),
        (["train", "--env", "CartPole-v1", "--run", "x" * 300], "cannot use"),
        (["status", "~nobody-at-all/run"], "status.json"),
        (["status", "nowhere"], "status.json"),
    ],
)
def test_a_mistake_exits_2_with_one_line(cli, arguments, hint):
    code, _, err = cli(*arguments)
    assert code == 2 and hint in err and len(err.splitlines()) == 1


def test_the_version_is_that_of_the_installed_package(cli):
    assert cli("--version") == (0, f"impala {metadata.version('impala-rl')}\n", "")


def test_native_windows_is_told_in_one_line_to_use_wsl():
    windows = "sys.platform = 'win32'; del signal.SIGHUP; sys.modules.update(fcntl=None, resource=None)"
    code = f"import argparse, runpy, signal, sys; {windows}; runpy.run_module('impala')"
    done = subprocess.run([sys.executable, "-c", code, "train"], capture_output=True, text=True)
    assert done.returncode == 2 and "WSL" in done.stderr and len(done.stderr.splitlines()) == 1


def test_cuda_without_a_gpu_is_refused(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, _, err = cli("train", "--env", "CartPole-v1", "--device", "cuda")
    assert code == 2 and "--device cpu" in err


def test_later_wins_and_the_saved_config_is_valid_input(cli, tmp_path):
    (tmp_path / "c.toml").write_text('[model]\ntorso = "MLP"\n[optim]\nlr = 0.25\neps = 0.5\n[env_args]\npay = 1')
    flags = ["--env", toy("Counter"), "--optim.lr", "0.125", "--env-arg", "pay=2", "--env-arg", "lengths=[5]"]
    code, out, _ = cli("train", "--serial", "--preset", "paper", "--config", "c.toml", "--frames", "1", *flags)
    assert code == 0 and out.startswith("finished")

    (saved,) = tmp_path.glob("runs/*/config.toml")
    config = resolve(read_layer(saved)).config
    assert (config.fleet.envs, config.optim.name, config.optim.eps, config.optim.lr) == (16, "rmsprop", 0.5, 0.125)
    assert config.env_args == {"pay": 2, "lengths": [5]}
    assert to_toml(config) == saved.read_text()


def test_the_atari_rules_are_printed_and_saved(cli, tmp_path, caplog):
    cli("train", "--serial", "--env", "ale/pong-v5", "--frames", "1", "--fleet.batch", "1", "--run", "é t")
    assert "frame skip 4, sticky actions 0.25, a lost life ends the return" in caplog.text
    saved = read_layer(tmp_path / "é t/config.toml")["atari"]
    assert (saved["frame_skip"], saved["sticky"], saved["life_loss_terminal"]) == (4, 0.25, True)


PRESETS = {  # From the papers that they follow, and from what the manual says of them.
    "gpu": {"fleet.unroll": 128, "fleet.batch": 256, "optim.passes": 1, "fleet.target_lag": None},
    "mario": {"algo": "a3c", "curiosity": "icm", "model.core": "lstm", "model.torso": "small"},
    "paper": {"fleet.unroll": 20, "fleet.batch": 32, "optim.name": "rmsprop", "optim.lr": 6e-4, "optim.eps": 0.01},
    "throughput": {"atari.screen_size": 44, "optim.passes": 1},
}


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_listed_and_gives_what_it_promises_with_no_setting_wasted(cli, caplog, name):
    assert name in cli("presets")[1]
    config = flatten(resolve(preset_layer(name) | {"env": "Pong", "log_info": []}).config.model_dump())
    assert PRESETS[name].items() <= config.items() and "no effect" not in caplog.text


def test_the_defaults_file_has_every_setting_that_is_not_unset_and_no_other():
    declared = {
        f"{table}.{name}".lstrip("."): field.default
        for table, section in sections()
        for name, field in section.model_fields.items()
        if isinstance(field.default, str | int | float)
    }
    assert declared == flatten(DEFAULTS["all"])


def test_every_block_of_the_defaults_is_by_family_and_holds_only_real_settings():
    blocks = {name: block for name, block in DEFAULTS.items() if name != "all"}
    impala.Config(**blocks.pop("several"))
    assert blocks.keys() - {"family", "q"} <= ALGORITHMS.keys()
    for name, block in blocks.items():
        assert block.keys() <= {"atari", "pixels", "vector", "control"}, (
            f"each key of [{name}] should begin with a family"
        )
        assert {key for layer in block.values() for key in flatten(layer)} <= flatten(DEFAULTS["all"]).keys()


def test_a_setting_that_a_released_run_lacks_has_an_assumed_value():
    stored = flatten(as_stored(tomllib.loads((RUN / "config.toml").read_text())))
    assert flatten(tomllib.loads(to_toml(resolve({"env": "CartPole-v1"}).config))).keys() <= stored.keys()


def test_a_stored_config_is_completed_by_what_it_assumed_and_not_by_the_defaults(monkeypatch):
    monkeypatch.setitem(defaults._ASSUMED["format-1"]["all"]["optim"], "lstm_segment", 7)
    assert from_toml((RUN / "config.toml").read_text()).optim.lstm_segment == 7


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--env CartPole-v1 --atari.screen-size 44 --model.layer-norm false", "--atari.screen-size --model.layer-norm"),
        (
            "--icm.bonus-weight 1 --model.core-size 8 --eval.greedy",
            "--model.core-size --icm.bonus-weight --eval.greedy",
        ),
        ("--model.core lstm --model.core-size 8 --optim.segment 4", "--optim.segment"),
        ("--algo sarsa --loss.double false", "--loss.double"),
        ("--loss.correction none --loss.trust-region 0.3", "--loss.trust-region"),
        ("--env ALE/Pong-v5 --atari.screen-size 44 --curiosity icm --icm.bonus-weight 1", ""),
        ("--loss.correction none --model.core lstm", ""),
        ("--algo ppo --optim.follow-lag", "--optim.follow-lag"),
        ("--env CartPole-v1 --optim.follow-lag --loss.correction none", "--optim.follow-lag"),
        ("--preset gpu --model.core lstm", ""),
        ("--preset paper", ""),
        (f"--config {RUN}/config.toml", ""),
    ],
)
def test_a_flag_that_the_run_will_never_read_is_named_in_a_warning(caplog, flags, named):
    add_run_options(parser := argparse.ArgumentParser())
    resolve(read_request(parser.parse_args(flags.split(), argparse.Namespace(began=0))).settings)
    assert [message.split()[0] for message in caplog.messages if "no effect" in message] == named.split()


@pytest.mark.parametrize("env", ["Pong", "CartPole-v1", "impala/Waypoints-v0"])
def test_one_setting_changes_one_thing(env):
    def changed_by(**settings):
        before, after = (flatten(resolve({"env": env, **layer}).config.model_dump()) for layer in ({}, settings))
        return {key for key in before if before[key] != after[key]}

    assert changed_by(model={"core": "lstm"}, fleet={"batch": 32}) == {"model.core", "fleet.batch"}


@pytest.mark.parametrize("env", [toy("toys/Registered-v0"), "cartpole", "FrozenLake-v1", "Blackjack-v1"])
def test_envs_without_images_get_an_mlp(env):
    assert resolve({"env": env}).config.model.torso == "mlp"


@pytest.mark.parametrize(
    ("asked", "actors", "sizes"),
    [
        ({}, 1, (8, 128, 8)),
        ({}, 2, (8, 128, 8)),
        ({}, 4, (4, 128, 8)),
        ({}, 9, (2, 128, 8)),
        ({}, 1000, (2, 128, 8)),
        ({"fleet": {"envs": 8}}, 1000, (8, 128, 8)),
        ({"fleet": {"target_lag": 6}}, 8, (6, 128, 8)),
        ({"model": {"core": "lstm"}}, 2, (8, 128, 8)),
        ({"model": {"core": "lstm"}}, 1000, (2, 128, 8)),
    ],
)
def test_more_actors_get_fewer_envs_and_the_same_unrolls(asked, actors, sizes):
    fleet = resolve(asked, actors=actors).config.fleet
    assert (fleet.envs, fleet.unroll, fleet.batch) == sizes


@pytest.mark.parametrize(
    ("asked", "stretches"),
    [
        ({"optim": {"minibatch": 1024}}, (4, 4)),
        ({"optim": {"minibatch": "1M"}}, (4, 4)),  # No more than a batch.
        ({"optim": {"minibatch": 64}}, (1, 1)),
        ({"optim": {"minibatch": 1024}, "replay": {"ratio": 1}}, (2, 2)),
        ({"optim": {"passes": 1, "decay_frames": 0}}, (0, 2)),
        ({"optim": {"passes": 1}, "loss": {"entropy_boost": 1}}, (2, 1)),
        (preset_layer("gpu"), (32, 32)),
    ],
)
def test_schedules_stretch_with_the_frames_of_a_gradient_step(asked, stretches, caplog):
    usual, config = resolve({}).config, resolve(asked).config
    decay = config.optim.decay_frames / usual.optim.decay_frames
    assert (decay, config.loss["boost_frames"] / usual.loss["boost_frames"]) == stretches
    assert resolve(config.model_dump(exclude_none=True)).config == config
    assert "no effect" not in caplog.text


def test_the_paper_preset_has_none_of_the_recipes_additions():
    paper = preset_layer("paper")
    assert all(table.keys() <= paper[name].keys() for name, table in Impala.defaults["atari"].items())
    config = resolve(paper).config
    assert not (config.loss["trust_region"] or config.optim.decay_frames or config.model.center_features)


def test_a_file_with_an_escape_byte_reads_as_it_is(tmp_path):
    (tmp_path / "file").write_bytes(b"# \x1b[1m\x01\x02\nseed = 3\n")
    assert read_text(tmp_path / "file", "file") == "# \x1b[1m\x01\x02\nseed = 3\n"
