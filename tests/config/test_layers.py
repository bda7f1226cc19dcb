import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

import impala
from impala.config.layers import from_toml, parse_layer, parse_value, read_layer, to_toml, validate
from impala.errors import UsageError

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
    path = tmp_path / "mes réglages.toml"
    path.write_bytes(data)
    assert read_layer(path) == MEANING


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"frames = 20k", "line 1"),
        (b"a = " + b"[" * 5000, "nests deeper"),
        (b"a" + b".a" * 50 + b" = 1", "nests deeper"),
        ("seed =\xa01".encode(), "no-break"),
        (b"#" * 70_000, "64 KiB"),
        (b"seed = 1\nSEED = 2", "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "bad.toml"
    path.write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_layer(path)


KEYS = st.sampled_from([*impala.Config.model_fields, "fleet.envs", "optim.name", "x"])
VALUES = st.sampled_from(["1", "-1", "1e99", "nan", "true", '"5k"', '""', "[]", "{a=1}", "1979-05-27", "9" * 5000])


@given(st.dictionaries(KEYS, VALUES))
def test_any_file_gives_a_config_or_a_clear_error(settings):
    text = "\n".join(f"{key} = {value}" for key, value in settings.items())
    try:
        config = validate(impala.Config, parse_layer(text, "file"))
    except UsageError as error:
        assert str(error)
    else:
        assert from_toml(to_toml(config)) == config


@pytest.mark.parametrize(
    ("typed", "value"),
    [("3", 3), ("False", False), ("[1, 2]", [1, 2]), ("4x4", "4x4"), ("", ""), ("NaN", float("nan"))],
)
def test_a_flags_value_is_toml_or_else_text(typed, value):
    assert repr(parse_value(typed)) == repr(value)
