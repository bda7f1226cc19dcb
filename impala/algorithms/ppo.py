"""PPO: a clipped surrogate against the behaviour policy, with GAE (Schulman et al. 2017, arXiv:1707.06347).

Advantages are recomputed in each minibatch, from the newest values.
"""

import torch

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults, default
from impala.unroll import Transitions, Unroll

_MAX_RATIO = 3.0


class PPOSettings(ActorCriticSettings):
    lam: float = default("loss.lam", ge=0, le=1)
    """λ: below 1, returns lean more on the value."""
    ratio_clip: float = default("loss.ratio_clip", gt=0)
    """The policy gains nothing by taking an importance ratio further than this from 1."""


class PPO(Algorithm):
    Settings = PPOSettings
    defaults = algorithm_defaults("ppo")

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        policy, settings = self.agent.policy, self.settings
        output = self.agent(unroll)
        target = lambda_return(output.value, transitions.reward, transitions.discount, transitions.valid, settings.lam)
        logits, value = output.logits[:-1], output.value[:-1]
        advantage = target - value.detach()

        log_ratio = policy.log_prob(logits, transitions.action) - policy.log_prob(
            transitions.logits, transitions.action
        )
        # Capped on the side that PPO leaves open, where a stale unroll can have any ratio (Ye et al. 2020).
        ratio = log_ratio.clamp(max=20).exp().clamp(max=max(_MAX_RATIO, 1 + settings.ratio_clip))
        clipped = ratio.clamp(1 - settings.ratio_clip, 1 + settings.ratio_clip)
        surrogate = torch.minimum(ratio * advantage, clipped * advantage)
        metrics = {"ratio": ratio, "ratio_clipped": ratio != clipped}
        return actor_critic_loss(self.agent, settings, logits, value, -surrogate, target, log_ratio, **metrics)
