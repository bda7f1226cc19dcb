"""A3C: n-step advantage actor-critic, with no correction for lag (Mnih et al. 2016, arXiv:1602.01783).

The paper's workers send gradients, while these actors send unrolls. n is `optim.segment`.
"""

from impala.algorithms.actor_critic import ActorCritic
from impala.algorithms.base import Loss
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults
from impala.unroll import Transitions, Unroll


class A3C(ActorCritic):
    defaults = algorithm_defaults("a3c")

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        policy = self.agent.policy
        output = self.agent(unroll)
        target = lambda_return(output.value, transitions.reward, transitions.discount, transitions.valid, lam=1.0)
        logits = output.logits[:-1]
        value = output.value[:-1]

        log_prob = policy.log_prob(logits, transitions.action)
        behaviour_log_prob = policy.log_prob(transitions.logits, transitions.action)
        advantage = target - value.detach()
        return self.actor_critic_loss(
            policy_loss=-log_prob * advantage,
            logits=logits,
            value=value,
            target=target,
            log_ratio=log_prob.detach() - behaviour_log_prob,
        )
