"""n-step Q-learning: rewards to the end of the segment (`optim.segment`), and then the best value."""

from torch import Tensor

from impala.algorithms.q_learning import QLearning, q_defaults
from impala.returns import lambda_return
from impala.trajectory import Transitions


class NStepQ(QLearning):
    defaults = q_defaults(segment=8)

    def td_target(self, moves: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        return lambda_return(best, moves.reward, moves.discount, moves.valid, lam=1.0)
