"""One-step Q-learning: a reward, and then the value of the best next action."""

from torch import Tensor

from impala.algorithms.q_learning import QLearning
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults
from impala.unroll import Transitions


class OneStepQ(QLearning):
    defaults = algorithm_defaults("q", "one-step-q")

    def td_target(self, transitions: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        return lambda_return(best, transitions.reward, transitions.discount, transitions.valid, lam=0.0)
