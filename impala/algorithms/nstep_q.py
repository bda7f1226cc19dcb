"""n-step Q-learning: rewards to the end of the segment (`optim.segment`), and then the best value."""

from torch import Tensor

from impala.algorithms.q_learning import QLearning
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults
from impala.unroll import Transitions


class NStepQ(QLearning):
    defaults = algorithm_defaults("q", "nstep-q")

    def td_target(self, transitions: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        return lambda_return(best, transitions.reward, transitions.discount, transitions.valid, lam=1.0)
