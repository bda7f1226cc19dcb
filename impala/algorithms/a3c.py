"""A3C: n-step advantage actor-critic with no correction for lag (Mnih et al. 2016, arXiv:1602.01783).

The paper's workers shipped gradients; these ship unrolls. n is `optim.segment`.
"""

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.returns import lambda_return
from impala.trajectory import Transitions, Unroll


class A3C(Algorithm):
    Settings = ActorCriticSettings
    defaults = {
        "atari": {"optim": {"passes": 1, "minibatch": 160, "segment": 20}, "fleet": {"unroll": 20}},
        "pixels": {
            "loss": {"entropy_weight": 0.02},
            "optim": {"passes": 1, "minibatch": 80, "segment": 5},
            "fleet": {"unroll": 20},
        },
        "vector": {"loss": {"entropy_weight": 5e-4}, "optim": {"passes": 1}},
    }

    def loss(self, unroll: Unroll, moves: Transitions) -> Loss:
        output = self.agent(unroll)
        target = lambda_return(output.value, moves.reward, moves.discount, moves.valid, lam=1.0)
        logits, value = output.logits[:-1], output.value[:-1]
        policy_loss = -self.agent.policy.log_prob(logits, moves.action) * (target - value.detach())
        return actor_critic_loss(self.agent, self.settings, logits, value, policy_loss, target)
