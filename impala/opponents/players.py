"""The opponents that play by a network or by a user's function."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any, NamedTuple

import safetensors.torch
import torch
from gymnasium import spaces
from torch import Tensor

from impala.config.schema import Config
from impala.envs.actions import ActionMap
from impala.envs.games import Seat
from impala.envs.masks import find_mask
from impala.envs.spaces import as_array, brief
from impala.envs.step_buffer import StepBuffer, read_reward
from impala.envs.turns import Turn
from impala.errors import UsageError
from impala.nets.acting import EVALUATION_EPSILON, acting_row, choose_action
from impala.nets.agent import Agent, build_agent, check_fit
from impala.nets.heads import EpsilonGreedy
from impala.opponents.pool import Architecture, Member
from impala.spec import EnvSpec
from impala.stats import FIXED
from impala.system.plugins import choose
from impala.system.seeds import seeded


class _Memory(NamedTuple):
    state: Tensor  # [S]
    action: Tensor


class NetworkOpponent:
    """A frozen policy. It reads observations as it was trained to, and has a recurrent state for each of its seats."""

    def __init__(
        self, agent: Agent, config: Config, width: int, generator: torch.Generator | None, number: int | None
    ) -> None:
        """It moves in at most `width` games at once. With no generator, it takes the best action."""
        self.agent = agent
        self.number = number
        self._config = config
        self._width = width
        self._generator = generator
        self._buffer: StepBuffer | None = None
        actions = agent.spec.actions
        no_action = torch.zeros(actions.shape, dtype=torch.float32 if actions.continuous else torch.int64)
        self._no_memory = _Memory(agent.initial_state(1)[0], no_action)

    def become(self, member: Member) -> None:
        """Take the weights of a member that has this architecture."""
        tensors = safetensors.torch.load(member.weights)
        check_fit(tensors, self.agent.state_dict())
        self.load(tensors)
        self.number = member.number

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.agent.load_state_dict(tensors)
        if isinstance(self.agent.policy, EpsilonGreedy):
            self.agent.policy.fix_epsilon(EVALUATION_EPSILON)

    def act(self, seats: Sequence[Seat]) -> list[Any]:
        if self._buffer is None:
            first = seats[0]
            spec = self.agent.spec
            self._buffer = StepBuffer(self._config, spec, first.observation_space, first.action_space, self._width)
        for row, seat in enumerate(seats):
            self._buffer.set_obs(row, seat.turn.observation, seat.turn.info)
        step = self._buffer.checked()
        observation = {name: torch.from_numpy(value[: len(seats)]) for name, value in step.observation.items()}
        return self._buffer.actions.to_env(self._choose(observation, seats).numpy())

    @torch.inference_mode()
    def _choose(self, observation: dict[str, Tensor], seats: Sequence[Seat]) -> Tensor:
        memories = [seat.memory or self._no_memory for seat in seats]
        row = acting_row(
            observation,
            reward=torch.tensor([read_reward(seat.turn.reward, self._config.env) for seat in seats]),
            first=torch.tensor([seat.memory is None for seat in seats]),
            previous_action=torch.stack([memory.action for memory in memories]),
            state=torch.stack([memory.state for memory in memories]),
            task=0,
        )
        logits, states = self.agent.policy_logits(row)
        actions = choose_action(self.agent, logits, self._generator)[0]
        if self.agent.state_size:
            for seat, state, action in zip(seats, states, actions, strict=True):
                seat.memory = _Memory(state, action)
        return actions


def build_opponent_agent(architecture: Architecture, game: EnvSpec) -> Agent:
    """Build a network with no weights yet. It obeys the game's masks even if it was trained without any."""
    spec = architecture.spec.model_copy(update={"masked": game.masked})
    model = architecture.model.model_copy(update={"precision": "fp32", "skip_unchanged": False})
    with seeded(0):  # Initialising the layers must not move the caller's generators.
        return build_agent(spec, model, torch.device("cpu"), architecture.epsilon_greedy).for_acting()


class FunctionOpponent:
    """A user's function from one agent's observation to its action."""

    number: int | None = FIXED

    def __init__(self, name: str, spec: EnvSpec) -> None:
        self._name = name
        self._spec = spec
        self._function, self._keywords = find_function(name)
        self._actions: ActionMap | None = None

    def act(self, seats: Sequence[Seat]) -> list[Any]:
        if self._actions is None:
            self._actions = ActionMap(self._spec, seats[0].action_space)
        return [self._move(seat.turn, self._actions) for seat in seats]

    def _move(self, turn: Turn, actions: ActionMap) -> Any:
        mask = find_mask(turn.observation, turn.info)
        offered = {"mask": mask, "agent": turn.agent}
        action = self._function(turn.observation, **{key: offered[key] for key in self._keywords})

        # Many envs end the game at an illegal move, which would pass for a win of the policy's.
        try:
            options = actions.chosen_options(action)
        except ValueError:
            chosen = brief(action)
            raise UsageError(f"the opponent {self._name} chose {chosen}, which is not in {actions.space}") from None
        if isinstance(actions.space, spaces.Discrete):
            action = int(as_array(action).item())
        if mask is not None and options and not actions.read_mask(mask)[0, options].all():
            raise UsageError(f"the opponent {self._name} chose {brief(action)}, which the action mask forbids")
        return action


def find_function(name: str) -> tuple[Callable[..., Any], list[str]]:
    """Return a user's opponent, and the keywords that it takes. Raises UsageError if there is no such function."""
    function: Callable[..., Any] = choose("opponent", name, {})
    try:
        parameters = signature(function)
        keywords = [key for key in list(parameters.parameters)[1:] if key in ("mask", "agent")]
        parameters.bind(None, **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        raise UsageError(
            f"the opponent {name} should be a function of an observation, which may also take `mask` and `agent`"
        ) from None
    return function, keywords
