"""What every algorithm has. Subclass `Algorithm` and its `Settings` to write your own."""

from typing import Any, ClassVar

from torch import Tensor, nn

from impala.algorithms.vtrace import RewardClip
from impala.config.defaults import Layer, default
from impala.config.schema import Section
from impala.nets.agent import Agent
from impala.unroll import Transitions, Unroll

Loss = tuple[Tensor, dict[str, Tensor]]
"""The loss of each step, and the metrics to log. All are [T, B]."""


class LossSettings(Section):
    discount: float = default("loss.discount", ge=0, le=1)
    """γ, the discount on the next step's return."""
    reward_clip: RewardClip = default("loss.reward_clip")
    """How rewards are clipped for learning; with none, only freak outliers are. Scores stay raw."""
    reward_ends_return: bool = default("loss.reward_ends_return")
    """End the return at every non-zero reward, as is often done in Pong."""


class Algorithm(nn.Module):
    """A loss. Its buffers and submodules are saved in checkpoints, and any parameters of its own are trained."""

    Settings: ClassVar[type[LossSettings]] = LossSettings
    """The [loss] table."""
    defaults: ClassVar[dict[str, Layer]] = {}
    """Where this algorithm departs from the defaults of a family of envs."""
    epsilon_greedy: ClassVar[bool] = False
    """Whether actors take the action with the highest logit, instead of drawing one from the logits."""

    def __init__(self, agent: Agent, settings: Any) -> None:
        super().__init__()
        self.agent = agent
        self.settings = settings

    def begin_batch(self, frames: int) -> None:
        """Called before each batch, with the number of frames trained on so far."""

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        """Return the loss and the metrics to log, all [T, B]. The learner leaves out the invalid transitions.

        `transitions` is the same minibatch as `unroll`, with its rewards and discounts ready to learn from.
        """
        raise NotImplementedError
