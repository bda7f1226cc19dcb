"""RLlib's IMPALA. The recommended settings are those of its tuned example for Pong."""

import ale_py
import gymnasium
import ray
from common import SKIP, read_options, report
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune.registry import register_env

NATURE = {
    "conv_filters": [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"], [512, 7, 1, "valid"]],
    "head_fcnet_hiddens": [],
}
TUNED = {"conv_filters": [[channels, 4, 2] for channels in (16, 32, 64, 128)], "head_fcnet_hiddens": [256]}


class CountingLearner(IMPALATorchLearner):
    """Reports as it trains, for RLlib's own counts come ten batches late."""

    steps = 0

    def compute_loss_for_module(self, *, batch: dict, **others: object) -> object:
        report(options, self.steps * SKIP, (options.run / "scores").read_text().split())
        self.steps += int(batch["loss_mask"].sum())
        return super().compute_loss_for_module(batch=batch, **others)


class Scored(gymnasium.wrappers.RecordEpisodeStatistics):
    """Writes down each game's score, so that the mean is of the same window as the others'."""

    def step(self, action: int) -> tuple:
        *result, info = super().step(action)
        if "episode" in info:
            with (options.run / "scores").open("a") as file:
                print(info.pop("episode")["r"], file=file)
        return *result, info


def make_game(settings: dict) -> gymnasium.Env:
    gymnasium.register_envs(ale_py)
    game = Scored(gymnasium.make(f"{options.env}NoFrameskip-v4"))
    return wrap_atari_for_new_api_stack(game, dim=settings["side"], framestack=None)


if __name__ == "__main__":
    options = read_options()
    (options.run / "scores").touch()
    runners, envs, learners = map(int, options.workers.split(","))
    # More CPUs are declared than there may be, or Ray would refuse to let its processes share them.
    ray.init(address="local", num_cpus=runners + learners + 1, include_dashboard=False, _node_ip_address="127.0.0.1")
    register_env("game", make_game)
    config = IMPALAConfig().environment(
        "game", env_config={"side": 64 if options.recommended else 84}, clip_rewards=True
    )
    config.debugging(seed=options.seed).learners(num_learners=learners, learner_class=CountingLearner)
    config.reporting(min_time_s_per_iteration=2)
    config.env_runners(
        num_env_runners=runners, env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=4)
    )
    config.training(timeout_s_sampler_manager=0.05)  # At its default of 0, the driver spins on a core as it waits.
    config.learners(learner_connector=lambda *_: FrameStackingLearner(num_frames=4))
    config.env_runners(num_envs_per_env_runner=envs)
    shared = {"vf_share_layers": True, "conv_activation": "relu"}
    if options.recommended:
        config.rl_module(model_config=shared | TUNED)
        entropy = [[0, 0.02], [3_000_000, 0.0]]
        config.training(train_batch_size_per_learner=500, lr=9e-4, grad_clip=30, vf_loss_coeff=1, entropy_coeff=entropy)
    else:
        config.env_runners(rollout_fragment_length=128)
        config.training(train_batch_size_per_learner=128 * envs).rl_module(model_config=shared | NATURE)

    algorithm = config.build_algo()
    while True:
        algorithm.train()
