"""One-step Sarsa: a reward, and then the value of the action really taken next, which row T holds too."""

from torch import Tensor

from impala.algorithms.q_learning import QLearning
from impala.algorithms.vtrace import lambda_return
from impala.unroll import Transitions


class Sarsa(QLearning):
    def td_target(self, transitions: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        return lambda_return(taken, transitions.reward, transitions.discount, transitions.valid, lam=0.0)
