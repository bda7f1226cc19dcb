"""Sample Factory's APPO on EnvPool's C++ emulators, as in its own example. It is timed for speed, and not scored."""

from common import read_options, report
from gymnasium.vector import VectorEnv
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.train import make_runner
from sf_common import base_settings
from sf_examples.envpool.atari.train_envpool_atari import parse_atari_args, register_atari_components

VectorEnv.closed = True  # EnvPool expects a newer Gymnasium to declare it. Only `close` reads it.

if __name__ == "__main__":
    options = read_options()
    mode, workers, envs = options.workers.split(",")
    settings = base_settings(options, mode, workers) | {
        "env_agents": envs,
        "num_epochs": 1,
        "num_batches_per_epoch": int(workers) * int(envs) * 128 // 256,
    }
    register_atari_components()
    _, runner = make_runner(parse_atari_args([f"--{name}={value}" for name, value in settings.items()]))
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(lambda _, said, __: report(options, said[LEARNER_ENV_STEPS]))
    runner.init()
    runner.run()
