"""IMPALA: an actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018, arXiv:1802.01561)."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from impala.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from impala.algorithms.base import Loss
from impala.algorithms.prediction import Predictor
from impala.algorithms.vtrace import vtrace
from impala.config.defaults import algorithm_defaults, default
from impala.config.units import Count, CountOrZero
from impala.nets.agent import Agent
from impala.unroll import Transitions, Unroll


class ImpalaSettings(ActorCriticSettings):
    lam: float = default("loss.lam", ge=0, le=1)
    """λ. Below 1, returns rely more on the value and less on sampled rewards."""
    advantage_lam: float = default("loss.advantage_lam", ge=0, le=1)
    """If this is below `lam`, it is the λ of the policy's advantages, and `lam` is only for the value's targets."""
    advantage_lam_frames: CountOrZero = default("loss.advantage_lam_frames")
    """The frames over which the advantages' λ falls from `lam` to `advantage_lam`. With 0 it starts there."""
    rho_max: float = default("loss.rho_max", gt=0, le=1000)
    """The clip on the importance ratio in each temporal difference."""
    c_max: float = default("loss.c_max", gt=0, le=1000)
    """The clip on the importance ratio in the trace."""
    trust_region: float = default("loss.trust_region", ge=0)
    """Stop moving an action's probability once its importance ratio is this far from 1. With 0 there is no limit."""
    kl_weight: float = default("loss.kl_weight", ge=0)
    """The weight of KL(μ ‖ π), which keeps the policy near the one that the actors played."""
    self_prediction: float = default("loss.self_prediction", ge=0)
    """The weight of the error in predicting the features, and the rewards, of four steps later. 0 is off."""
    entropy_boost: float = default("loss.entropy_boost", ge=1, le=1000)
    """The entropy weight starts this many times as high, so that the agent explores before it settles."""
    boost_frames: Count = default("loss.boost_frames")
    """The frames over which the entropy boost falls to 1."""
    correction: Literal["vtrace", "one-step", "epsilon", "none"] = default("loss.correction")
    """V-trace, or one of the paper's ablations (section 5.2), which have no trust region or KL penalty either."""


class Impala(ActorCritic):
    Settings = ImpalaSettings
    defaults = algorithm_defaults("impala")

    # These are tensors, so that they can change under a CUDA graph.
    boost: Tensor
    advantage_lam: Tensor

    def __init__(self, agent: Agent, settings: ImpalaSettings) -> None:
        super().__init__(agent, settings)
        self._has_trust_region = settings.correction == "vtrace" and settings.trust_region > 0
        self._has_kl_penalty = settings.correction == "vtrace" and settings.kl_weight > 0
        self._self_predictor = None
        if settings.self_prediction:
            self._self_predictor = Predictor(agent.feature_size, agent.policy.code_size)
        self.register_buffer("boost", torch.ones(()), persistent=False)
        self.register_buffer("advantage_lam", torch.tensor(settings.advantage_lam), persistent=False)

    def loss(self, unroll: Unroll, transitions: Transitions, features: Tensor | None = None) -> Loss:
        """A subclass that has called `agent.encode` passes its `features`, so that the encoder runs only once."""
        policy = self.agent.policy
        settings = self.settings
        if features is None and self._self_predictor is not None:
            features = self.agent.encode(unroll)
        output = self.agent(unroll, features)
        logits = output.logits[:-1]
        value = output.value[:-1]

        log_prob = policy.log_prob(logits, transitions.action)
        behaviour_log_prob = policy.log_prob(transitions.logits, transitions.action)
        log_ratio = log_prob.detach() - behaviour_log_prob
        ratio = log_ratio.clamp(max=20).exp()
        returns = partial(
            vtrace,
            log_ratio=log_ratio if settings.correction == "vtrace" else torch.zeros_like(log_ratio),
            reward=transitions.reward,
            discount=transitions.discount,
            value=output.value,
            valid=transitions.valid,
            rho_max=settings.rho_max,
            c_max=settings.c_max,
        )
        target, advantage = returns(lam=settings.lam)
        if settings.advantage_lam < settings.lam:
            _, advantage = returns(lam=self.advantage_lam)

        if self._has_trust_region:
            advantage = advantage * self._is_inside_trust_region(log_ratio, advantage)
        elif settings.correction == "one-step":
            advantage = advantage * ratio.clamp(max=settings.rho_max)
        elif settings.correction == "epsilon":
            log_prob = torch.log(log_prob.exp() + 1e-6)

        loss, metrics = self.actor_critic_loss(
            policy_loss=log_prob * -advantage,
            logits=logits,
            value=value,
            target=target,
            log_ratio=log_ratio,
            entropy_boost=self.boost,
        )
        if self._has_kl_penalty:
            loss = loss.add(policy.divergence(transitions.logits, logits), alpha=settings.kl_weight)
        if self._self_predictor is not None:
            action = policy.code(transitions.action)
            error = self._self_predictor(features, action, transitions.reward, transitions.valid)
            loss = loss.add(error, alpha=settings.self_prediction)
            metrics["self_prediction_loss"] = error
        return loss, metrics | _ratio_metrics(ratio, settings.rho_max)

    def begin_batch(self, frames: int) -> None:
        settings = self.settings
        self.boost.fill_(_falling(settings.entropy_boost, 1, frames, settings.boost_frames))
        self.advantage_lam.fill_(_falling(settings.lam, settings.advantage_lam, frames, settings.advantage_lam_frames))

    def _is_inside_trust_region(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """The clip of IMPACT (Luo et al. 2019, arXiv:1912.00167), with the actors' policy as its target policy."""
        is_inside: Tensor = log_ratio.expm1() * advantage.sign() <= self.settings.trust_region
        return is_inside


def _falling(start: float, end: float, frames: int, duration: int) -> float:
    """Go in a straight line from `start` to `end` over `duration` frames, and stay there."""
    if frames >= duration:
        return end
    return end + (start - end) * (1 - frames / duration)


def _ratio_metrics(ratio: Tensor, rho_max: float) -> dict[str, Tensor]:
    cut = (ratio - rho_max).relu_()  # Its mean is the share of the importance weight that the clip removes.
    return {"ratio": ratio, "ratio_deviation": (ratio - 1).abs(), "ratio_clipped": cut > 0, "ratio_cut": cut}
