"""A3C: n-step advantage actor-critic with no correction for lag (Mnih et al. 2016, arXiv:1602.01783).

The paper's workers shipped gradients; these ship unrolls. n is `optim.segment`.
"""

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults
from impala.unroll import Transitions, Unroll


class A3C(Algorithm):
    Settings = ActorCriticSettings
    defaults = algorithm_defaults("a3c")

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        output = self.agent(unroll)
        target = lambda_return(output.value, transitions.reward, transitions.discount, transitions.valid, lam=1.0)
        logits, value = output.logits[:-1], output.value[:-1]
        log_prob = self.agent.policy.log_prob(logits, transitions.action)
        log_ratio = log_prob.detach() - self.agent.policy.log_prob(
            transitions.logits, transitions.action
        )  # Only to be logged.
        policy_loss = -log_prob * (target - value.detach())
        return actor_critic_loss(self.agent, self.settings, logits, value, policy_loss, target, log_ratio)
