"""An algorithm of your own: impala train --env CartPole-v1 --algo examples.my_algorithm:Optimist --loss.regret 0.8"""

import torch

import impala


class Optimist(impala.Algorithm):
    """An actor-critic that learns less from bad surprises than from good ones."""

    class Settings(impala.Algorithm.Settings):
        regret: float = 0.5
        """The weight of a negative advantage."""

    def loss(self, unroll, transitions) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        policy = self.agent.policy
        logits, value, _ = self.agent(unroll)  # [T+1, B, A] and [T+1, B]
        log_prob = policy.log_prob(logits[:-1], transitions.action)
        log_ratio = log_prob - policy.log_prob(transitions.logits, transitions.action)
        target, advantage = impala.vtrace(log_ratio, transitions.reward, transitions.discount, value, transitions.valid)

        self.agent.value.rescale(target)
        scale = self.agent.value.scale  # The running size of returns, which makes the loss suit any rewards.
        weight = torch.where(advantage < 0, self.settings.regret, 1.0)
        value_loss = 0.5 * ((target - value[:-1]) / scale).square()
        entropy = policy.entropy(logits[:-1])
        loss = value_loss - weight * log_prob * advantage / scale - 0.001 * entropy
        return loss, {"value_loss": value_loss, "entropy": entropy}
