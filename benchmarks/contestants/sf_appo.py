"""Sample Factory's APPO. The recommended settings are those of its own Atari example."""

from ale_py.registration import register_v0_v4_envs
from common import read_options, report
from sample_factory.algo.runners.runner import Runner
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.train import make_runner
from sf_common import base_settings
from sf_examples.atari.train_atari import parse_atari_args, register_atari_components

register_v0_v4_envs()  # Under Sample Factory's older Gymnasium, importing ale-py does not.


def on_trained(runner: Runner, message: dict, policy: int) -> None:
    # Not its "reward", which leaves out the random steps with which it staggers the first games.
    scores = runner.policy_avg_stats.get("RecordEpisodeStatistics_reward", [[]])[policy]
    report(options, message[LEARNER_ENV_STEPS], scores)


if __name__ == "__main__":
    options = read_options()
    mode, workers, envs = options.workers.split(",")
    settings = base_settings(options, mode, workers) | {"num_envs_per_worker": envs}
    if not options.recommended:
        batches = int(workers) * int(envs) * 128 // 256
        settings |= {"num_epochs": 1, "num_batches_per_epoch": batches, "normalize_input": False}
    register_atari_components()
    _, runner = make_runner(parse_atari_args([f"--{name}={value}" for name, value in settings.items()]))
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(on_trained)
    runner.init()
    runner.run()
