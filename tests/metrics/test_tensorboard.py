from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from impala.metrics.tensorboard import TensorBoard
from tests.builders import charts


def test_tensorboards_own_loader_reads_the_settings_and_each_actors_scalars(tmp_path):
    board = TensorBoard(tmp_path / "tensorboard", 0, {"optim.lr": 0.0125, "env": "CartPole-v1", "env_wrapper": ["a:b"]})
    board.add(100, {"entropy": 0.5}, {"box": {"score": 3.0}, "idle": {}})

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["optim.lr"].number_value == 0.0125
    assert settings["env_wrapper"].string_value == "['a:b']"
    assert charts(tmp_path) == {"learner/entropy": [(100, 0.5)], "actors/box/score": [(100, 3.0)]}
    assert charts(tmp_path, "actors/box") == {"actor/score": [(100, 3.0)]}
