"""IMPALA: an actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018, arXiv:1802.01561)."""

from typing import Literal

import torch

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.vtrace import vtrace
from impala.config.defaults import algorithm_defaults, default
from impala.config.units import Count
from impala.nets.agent import Agent
from impala.unroll import Transitions, Unroll

# A stale batch is far from the policy before any step is taken. Limits that suit a fresh one would then hold the policy
# back, and cut every trace short.
_STALE_REGION = 5  # The trust region's bounds are raised to this power.
_STALE_CLIPS = 1.25  # And V-trace's clips are this many times as high.


class ImpalaSettings(ActorCriticSettings):
    lam: float = default("loss.lam", ge=0, le=1)
    """λ: below 1, returns lean more on the value."""
    rho_max: float = default("loss.rho_max", gt=0, le=1000)
    """The clip on the importance ratio in each temporal difference."""
    c_max: float = default("loss.c_max", gt=0, le=1000)
    """The clip on the importance ratio in the trace."""
    trust_region: float = default("loss.trust_region", ge=0)
    """Stop pushing an action whose importance ratio is already this far from 1 that way; 0 never stops."""
    entropy_boost: float = default("loss.entropy_boost", ge=1, le=1000)
    """The entropy weight starts this many times higher, so that the agent tries much before it settles."""
    boost_frames: Count = default("loss.boost_frames")
    """Frames over which that boost falls to 1."""
    correction: Literal["vtrace", "one-step", "epsilon", "none"] = default("loss.correction")
    """V-trace, or one of the paper's ablations (section 5.2), which have no trust region either."""


class Impala(Algorithm):
    Settings = ImpalaSettings
    defaults = algorithm_defaults("impala")

    boost: torch.Tensor
    _region_power: torch.Tensor
    _clip_factor: torch.Tensor

    def __init__(self, agent: Agent, settings: ImpalaSettings) -> None:
        super().__init__(agent, settings)
        for name in ("boost", "_region_power", "_clip_factor"):
            self.register_buffer(name, torch.ones(()), persistent=False)

    def begin_batch(self, frames: int) -> None:
        remaining = max(0.0, 1 - frames / self.settings.boost_frames)
        self.boost.fill_(1 + (self.settings.entropy_boost - 1) * remaining)

    def allow_for_lag(self, staleness: float) -> None:
        self._region_power.fill_(1 + (_STALE_REGION - 1) * staleness)
        is_held = self.settings.correction == "vtrace" and self.settings.trust_region > 0  # Or higher clips run away.
        self._clip_factor.fill_(1 + (_STALE_CLIPS - 1) * staleness * is_held)

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        policy, settings = self.agent.policy, self.settings
        output = self.agent(unroll)
        logits, value = output.logits[:-1], output.value[:-1]
        log_prob = policy.log_prob(logits, transitions.action)
        log_ratio = log_prob.detach() - policy.log_prob(transitions.logits, transitions.action)
        ratio = log_ratio.clamp(max=20).exp()
        rho_max = self._clip_factor * settings.rho_max
        c_max = rho_max if settings.c_max == settings.rho_max else self._clip_factor * settings.c_max

        target, advantage = vtrace(
            log_ratio if settings.correction == "vtrace" else torch.zeros_like(log_ratio),
            transitions.reward,
            transitions.discount,
            output.value,
            transitions.valid,
            settings.lam,
            rho_max,
            c_max,
        )
        if settings.correction == "one-step":
            advantage = advantage * ratio.clamp(max=rho_max)
        elif settings.correction == "epsilon":
            log_prob = torch.log(log_prob.exp() + 1e-6)
        elif settings.correction == "vtrace" and settings.trust_region:
            # The clip of IMPACT (Luo et al. 2019, arXiv:1912.00167), with the actors' policy as its target policy.
            deviation = (log_ratio / self._region_power).expm1_()
            advantage = advantage * (deviation * advantage.sign() <= settings.trust_region)

        cut = (ratio - rho_max).relu_()  # Its mean is the share of the importance weight that the clip takes.
        metrics = {"ratio": ratio, "ratio_deviation": (ratio - 1).abs(), "ratio_clipped": cut > 0, "ratio_cut": cut}
        terms = logits, value, log_prob * -advantage, target, log_ratio
        return actor_critic_loss(self.agent, settings, *terms, self.boost, **metrics)
