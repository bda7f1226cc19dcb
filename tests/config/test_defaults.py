import pytest

import impala
from impala.algorithms.impala import Impala
from impala.algorithms.registry import ALGORITHMS
from impala.cli.run_options import sections
from impala.config.defaults import DEFAULTS, flatten
from impala.config.layers import preset_layer, presets
from tests.builders import Rig
from tests.config.resolving import resolved

# From the papers that the presets follow, and from what the manual says of them.
PRESETS = {
    "gpu": {"fleet.unroll": 128, "fleet.batch": 256, "optim.passes": 1, "fleet.target_lag": None},
    "mario": {"algo": "a3c", "curiosity": "icm", "model.core": "lstm", "model.torso": "small"},
    "paper": {"fleet.unroll": 20, "fleet.batch": 32, "optim.name": "rmsprop", "optim.lr": 6e-4, "optim.eps": 0.01},
    "throughput": {"atari.screen_size": 44, "optim.passes": 1},
}


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_listed_and_gives_what_it_promises_with_no_setting_wasted(cli, caplog, name):
    _, listing, _ = cli("presets")
    assert name in listing
    config = resolved(preset_layer(name) | {"env": "Pong", "log_info": []})
    assert PRESETS[name].items() <= flatten(config.model_dump()).items()
    assert "no effect" not in caplog.text


def test_the_paper_preset_has_none_of_the_default_recipes_additions():
    paper = preset_layer("paper")
    assert flatten(Impala.defaults["atari"]).keys() <= flatten(paper).keys()
    config = resolved(paper)
    assert config.loss["trust_region"] == 0
    assert config.optim.decay_frames == 0
    assert not config.model.center_features


def test_the_paper_preset_has_the_same_agent_for_several_games():
    one = resolved(preset_layer("paper") | {"env": "ALE/Boxing-v5"})
    several = resolved(preset_layer("paper") | {"env": "ALE/Boxing-v5,ALE/Breakout-v5"})
    assert several.model.model_dump() == one.model.model_dump() | {"scale_value": True}
    assert several.optim == one.optim


def test_the_defaults_file_has_every_setting_that_is_not_unset_and_no_other():
    declared = {}
    for table, section in sections():
        for name, field in section.model_fields.items():
            if isinstance(field.default, str | int | float):
                declared[f"{table}.{name}".lstrip(".")] = field.default
    assert declared == flatten(DEFAULTS["all"])


def test_every_table_of_the_defaults_is_by_family_and_holds_only_real_settings():
    tables = {name: table for name, table in DEFAULTS.items() if name != "all"}
    impala.Config(**tables.pop("several"))
    assert tables.keys() - {"family", "q"} <= ALGORITHMS.keys()
    for table in tables.values():
        for family, layer in table.items():
            assert family in ("atari", "arcade", "pixels", "vector", "control", "game", "grid", "memory")
            assert flatten(layer).keys() <= flatten(DEFAULTS["all"]).keys()


def test_a_games_board_is_convolved_and_its_other_inputs_are_not():
    mask, board = Rig("pettingzoo.classic.connect_four_v3:env").agent.describe_inputs()
    assert board.endswith("convolved, board torso")
    assert mask.endswith("mlp torso")
