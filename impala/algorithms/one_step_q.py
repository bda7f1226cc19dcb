"""One-step Q-learning: a reward, and then the value of the best next action."""

from torch import Tensor

from impala.algorithms.q_learning import QLearning
from impala.config.layers import merge
from impala.returns import lambda_return
from impala.trajectory import Transitions


class OneStepQ(QLearning):
    # Each copy of the target network carries news back by only one step, so it needs many.
    defaults = QLearning.defaults | {
        "vector": merge(QLearning.defaults["vector"], {"frames": 1_000_000, "loss": {"target_frames": 1000}})
    }

    def td_target(self, moves: Transitions, best: Tensor, taken: Tensor) -> Tensor:
        return lambda_return(best, moves.reward, moves.discount, moves.valid, lam=0.0)
