"""The agent: an encoder, an optional recurrent core, and heads. The actors and the learner build the same one."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from impala.config.schema import ModelConfig
from impala.errors import UsageError
from impala.nets.all_reduce import AllReduce
from impala.nets.center import Center
from impala.nets.cores import LSTM
from impala.nets.encoders import Encoder, concatenate, make_encoder
from impala.nets.heads import EpsilonGreedy, PolicyHead, make_policy
from impala.nets.normalizers import Inputs, TaskNormalizer
from impala.nets.popart import ValueHead
from impala.nets.task_statistics import copy_statistics
from impala.nets.user_modules import UserCore, UserEncoder
from impala.spec import ILLEGAL, MASK, TASK, EnvSpec, part_name
from impala.system import machine
from impala.unroll import Unroll


class Output(NamedTuple):
    logits: Tensor  # [T+1, B, A]
    value: Tensor  # [T+1, B]
    state: Tensor  # [B, S]; after the last row


class Agent(nn.Module):
    """Maps observations to a policy and a value. `build_agent` makes one.

    `initial_state` starts an episode, `act` takes one step, and calling the agent evaluates a whole unroll.

    The heads read the encoder's features as well as the core's output, so that a core does not slow the learning of
    what needs no memory.
    """

    def __init__(
        self,
        *,
        spec: EnvSpec,
        dtype: torch.dtype,
        inputs: Inputs,
        encoder: Encoder,
        center: Center | None,
        value_encoder: Encoder | None,
        value_center: Center | None,
        core: LSTM | UserCore | None,
        policy: PolicyHead,
        value: ValueHead,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.dtype = dtype  # What the torsos compute in.
        self.state_size = core.state_size if core else 0
        self.feature_size = encoder.size
        # Checkpoints name tensors after these attributes. Their order is that of the sum in the gradient's norm.
        self.inputs = inputs
        self.torsos = encoder
        self.value_torsos = value_encoder  # If the value does not share the policy's encoder.
        self.center = center
        self.value_center = value_center
        self.policy = policy
        self.value = value
        self.core = core

    def initial_state(self, width: int) -> Tensor:  # [B, S]
        """Return the recurrent state that an episode starts with."""
        return self.value.scales.new_zeros(width, self.state_size)

    def act(self, row: Unroll, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action, the behaviour logits and the next state for an unroll of one row."""
        logits, state = self.policy_logits(row)
        logits = self.policy.behaviour(logits, generator)
        return self.policy.sample(logits, generator), logits, state

    def encode(self, unroll: Unroll) -> Tensor:  # [T+1, B, feature_size]
        """Return the features that the core and the policy read, for a loss that has another use for them too."""
        return _encode(self.torsos, self.center, unroll).reshape(*unroll.first.shape, -1)

    def forward(self, unroll: Unroll, features: Tensor | None = None) -> Output:
        """Evaluate every row of a restacked unroll, starting from its recurrent state. `features` are from `encode`."""
        features = _encode(self.torsos, self.center, unroll) if features is None else features.flatten(0, 1)
        value_features = features
        if self.value_torsos is not None:
            value_features = _encode(self.value_torsos, self.value_center, unroll)
        memory, state = self._run_core(features, unroll)
        logits = self._masked_logits(concatenate([features, *memory]), unroll)
        value = self.value(concatenate([value_features, *memory]), unroll)
        return Output(logits, value, state)

    def policy_logits(self, unroll: Unroll) -> tuple[Tensor, Tensor]:
        """Return the logits and the state after them, without computing the value."""
        features = _encode(self.torsos, self.center, unroll)
        memory, state = self._run_core(features, unroll)
        return self._masked_logits(concatenate([features, *memory]), unroll), state

    def action_values(self, unroll: Unroll) -> Tensor:  # [T+1, B, A]
        """Return a Q agent's values, in the duelling form (Wang et al. 2016): the value plus the centred logits."""
        logits, value, _ = self(unroll)
        if self.spec.masked:
            legal = logits > ILLEGAL
            mean = (logits * legal).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True)
        else:
            mean = logits.mean(-1, keepdim=True)
        q: Tensor = value.unsqueeze(-1) + self.value.scale_for(unroll).unsqueeze(-1) * (logits - mean)
        return q

    def for_acting(self) -> Self:
        """Give up training, in exchange for faster steps."""
        self.torsos.prepare_for_acting()
        return self.requires_grad_(False).eval()

    def learning_from(self, minibatch: Unroll) -> AbstractContextManager[None]:
        """Enclose a loss and its backward pass. See `ValueHead.learning_from`."""
        # A Q agent's logits are in units of the value's scale too.
        scaled_layers = [self.policy] if isinstance(self.policy, EpsilonGreedy) else []
        return self.value.learning_from(minibatch, scaled_layers)

    def encoders(self) -> list[Encoder]:
        if self.value_torsos is None:
            return [self.torsos]
        return [self.torsos, self.value_torsos]

    def hidden_matrices(self) -> set[Tensor]:
        """Return the weights of the hidden layers, which are the ones that suit Muon. Embeddings do not."""
        parts: list[nn.Module] = [*self.encoders()]
        if self.core is not None and not self.spec.has_images:  # The recipes for images step the core by Adam.
            parts.append(self.core)
        matrices: set[Tensor] = set()
        for part in parts:
            for module in part.modules():
                if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    matrices |= {parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1}
        return matrices

    def describe_inputs(self) -> list[str]:
        """Say how each part of an observation is read."""
        lines = [f"{name}: {method}" for name, method in self.torsos.methods.items()]
        for path, leaf in self.spec.observation_space.leaves():
            if path and leaf.kind == "Ignored":
                lines.append(f"{part_name(path, 'observation')}: left out")
        return lines

    def unbounded_parameters(self) -> set[Tensor]:
        """Return the parameters that are in the units of the reward, and so may be large in a healthy run."""
        return set(self.value.parameters())

    @torch.no_grad()
    def copy_from(self, source: "Agent", *, policy: bool, value: bool, same_tasks: bool) -> None:
        """Take over another agent's normalisers and encoders, and those of its heads that are asked for.

        The core goes with the policy, because it reads the previous action.
        """
        for own, other in zip(self._statistics(), source._statistics(), strict=True):
            copy_statistics(own, other, pool=_is_per_task(other) and not (same_tasks and _is_per_task(own)))
        pairs: list[tuple[nn.Module | None, nn.Module | None]] = [
            (self.torsos, source.torsos),
            (self.value_torsos, source.value_torsos),
        ]
        if value:
            pairs.append((self.value, source.value))
        if policy:
            pairs.append((self.core, source.core))
            # Only the parameters, because a Q agent's ε belongs to its run and a new run explores anew.
            for parameter, trained in zip(self.policy.parameters(), source.policy.parameters(), strict=True):
                parameter.copy_(trained)
        for part, other_part in pairs:
            if part is not None and other_part is not None:
                part.load_state_dict(other_part.state_dict())

    def _statistics(self) -> list[nn.Module]:
        centers = [center for center in (self.center, self.value_center) if center is not None]
        return [*self.inputs, *centers]

    def _masked_logits(self, features: Tensor, unroll: Unroll) -> Tensor:
        logits: Tensor = self.policy(features).view(*unroll.first.shape, -1)
        if self.spec.masked:
            return logits.where(unroll.observation[MASK], ILLEGAL)
        return logits

    def _run_core(self, features: Tensor, unroll: Unroll) -> tuple[list[Tensor], Tensor]:
        """Return the core's output in a list, which is empty if there is no core, and the state after it."""
        if self.core is None:
            return [], unroll.state
        previous_action = self.policy.code(torch.cat([unroll.previous_action[None], unroll.action[:-1]]))
        previous_reward = unroll.reward.clamp(-1, 1).unsqueeze(-1)
        previous_step = torch.cat([previous_action, previous_reward], -1) * ~unroll.first.unsqueeze(-1)
        inputs = torch.cat([features.unflatten(0, unroll.first.shape), previous_step], -1)
        memory, state = self.core(inputs, unroll.first, unroll.state)
        return [memory.flatten(0, 1)], state


def build_agent(
    spec: EnvSpec,
    config: ModelConfig,
    device: torch.device,
    epsilon_greedy: bool = False,
    all_reduce: AllReduce | None = None,
) -> Agent:
    """Build an agent with new weights. Its running statistics are shared with other learners through `all_reduce`."""
    all_reduce = all_reduce or AllReduce()
    dtype = torch.bfloat16 if config.precision == "auto" and _has_bf16(device) else torch.float32

    tasks = spec.tasks if config.per_task else 1
    inputs = Inputs(spec.inputs, config.normalize_input, all_reduce, tasks)
    encoder = _make_encoder(spec, inputs, config, dtype)
    value_encoder = _make_encoder(spec, inputs, config, dtype) if config.separate_value else None
    center = Center(encoder.size, all_reduce, tasks) if config.center_features else None
    value_center = Center(encoder.size, all_reduce, tasks) if center and config.separate_value else None

    core_inputs = encoder.size + sum(spec.actions.discrete) + spec.actions.continuous + 1  # With the action and reward.
    user_core = UserCore(config.core, core_inputs) if ":" in config.core else None
    memory_size = config.core_size if config.core == "lstm" else 0
    if user_core is not None:
        memory_size = user_core.size
    policy = make_policy(encoder.size + memory_size, spec, epsilon_greedy, config.initial_std)
    value = ValueHead(
        encoder.size + memory_size,
        spec.tasks,
        all_reduce,
        adaptive=config.scale_value,
        centred=config.center_features,
        around_zero=epsilon_greedy,
    )
    core = LSTM(core_inputs, memory_size) if config.core == "lstm" else user_core

    agent = Agent(
        spec=spec,
        dtype=dtype,
        inputs=inputs,
        encoder=encoder,
        center=center,
        value_encoder=value_encoder,
        value_center=value_center,
        core=core,
        policy=policy,
        value=value,
    )
    # The kernels of a 3D convolution, which a user's torso may hold, have no channels-last format.
    has_volumes = any(tensor.ndim == 5 for tensor in agent.state_dict().values())
    # A user's encoder or core gets plain tensors, and may call `view` on what its convolutions make of them.
    has_user_modules = config.encoder != "auto" or user_core is not None
    memory_format = torch.preserve_format if has_volumes or has_user_modules else torch.channels_last
    agent.to(device, memory_format=memory_format)  # type: ignore[call-overload]
    # Statistics for each task have four axes too, and are no convolution's weights.
    inputs.to(memory_format=torch.contiguous_format)
    return agent


def check_fit(saved: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> None:
    """Refuse saved tensors that are not the needed ones, as happens after a change to the code of a user's torso."""
    for name in sorted(saved.keys() | needed.keys()):
        was = list(saved[name].shape) if name in saved else "absent"
        now = list(needed[name].shape) if name in needed else "absent"
        if was != now:
            raise UsageError(f"the model's code has changed since the checkpoint: {name} was {was} and is now {now}")


def _make_encoder(spec: EnvSpec, inputs: Inputs, config: ModelConfig, dtype: torch.dtype) -> Encoder:
    if config.encoder == "auto":
        return make_encoder(inputs, config, dtype)
    return UserEncoder(config.encoder, spec, dtype)


def _encode(encoder: Encoder, center: Center | None, unroll: Unroll) -> Tensor:  # [(T+1) × B, features]
    features: Tensor = encoder(unroll)
    if center is not None:
        features = center(features, unroll.real, unroll.observation.get(TASK))
    return features


def _is_per_task(part: nn.Module) -> bool:
    return isinstance(part, TaskNormalizer) or (isinstance(part, Center) and part.is_per_task)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return machine.has_native_bf16()
