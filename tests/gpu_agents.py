"""The settings that are tried on a GPU, whether it is a real one or fake tensors stand in for it."""

from impala.config.defaults import merge
from impala.config.layers import preset_layer
from tests.builders import cue, toy
from tests.envs.builders import Spaces, named
from tests.nets.test_readers import EVERYTHING

OWN_MODULES = {"encoder": "examples.my_encoder:Attention", "core": "examples.my_core:GRU"}
LSTM = {"model": {"core": "lstm"}, "optim": {"lstm_segment": 2}}

# Every algorithm, torso, optimiser and kind of input and action is in at least one of these.
AGENTS = {
    "defaults": {},
    "lstm": LSTM,
    "vector": {"env": "CartPole-v1"},
    "control": {"env": "Pendulum-v1"},
    "paper": preset_layer("paper"),
    "a3c, nature": {"algo": "a3c", "model": {"torso": "nature"}},
    "ppo, deep, adam": {"algo": "ppo", "model": {"torso": "deep"}, "optim": {"name": "adam"}},
    "nstep-q, lstm": merge(LSTM, {"algo": "nstep-q"}),
    "one-step-q, small, rmsprop": {"algo": "one-step-q", "model": {"torso": "small"}, "optim": {"name": "rmsprop"}},
    "sarsa, mlp, icm": {"algo": "sarsa", "model": {"torso": "mlp"}, "curiosity": "icm"},
    "box": merge(LSTM, {"env": toy("Target"), "curiosity": "icm"}),
    "multi": {"env": toy("Target"), "env_args": {"kind": "multi"}, "algo": "ppo"},
    "dict": {"env": toy("Sights"), "env_args": {"form": "both"}},
    "grids, text and sequences": {"env": named(lambda: Spaces(EVERYTHING))},
    "own modules": {"env": "examples.my_encoder:Beacons", "model": OWN_MODULES},
    "masked tree": merge(LSTM, {"env": cue("Tree"), "curiosity": "icm"}),
    "tasks": {"env": f"{cue('Large')},{cue('Small')}", "algo": "nstep-q"},
    "games": {"env": "ALE/Boxing-v5,ALE/Breakout-v5"},
}
