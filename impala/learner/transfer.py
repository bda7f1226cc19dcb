"""`--init-from`: starts a new run from another run's agent."""

import logging

import torch

from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.interface import LearnerState
from impala.learner.learner import LocalLearner, agent_state
from impala.nets.agent import Agent, build_agent, check_fit
from impala.spec import EnvSpec
from impala.system.seeds import seeded

log = logging.getLogger(__name__)

_FREE_SETTINGS = ("initial_std", "precision", "skip_unchanged", "compile")  # Trained weights suit any value of these.

# In another env, the inputs' statistics count as this many rows. Those of millions of frames would hardly move.
_CARRIED_ROWS = 1000


def initialize(
    learner: LocalLearner,
    source_state: LearnerState,
    source_config: Config,
    source_spec: EnvSpec,
    config: Config,
    spec: EnvSpec,
) -> None:
    """Copy the source's agent into the learner's. The algorithm, env and actions may differ, but not the encoder."""
    name = f"--init-from {config.init_from}"
    differences = source_spec.input_differences(spec)
    if differences:
        raise UsageError(
            f"{name} is for {source_spec}, as in {source_config.env}; this env has {spec} ({'; '.join(differences)})"
        )

    keeps_policy = _has_same_actions(source_spec, spec)
    has_same_tasks = source_config.env == config.env or source_spec.tasks == spec.tasks == 1
    keeps_value = keeps_policy and has_same_tasks
    flags = _flags_to_match(source_config, config, spec, keeps_value)
    if flags:
        raise UsageError(f"{name} has another model; add {' '.join(flags)}")

    source = _load_agent(source_state, source_config, source_spec)
    learner.agent.copy_from(source, policy=keeps_policy, value=keeps_value, same_tasks=has_same_tasks)
    if not keeps_value:
        learner.agent.inputs.limit_count(_CARRIED_ROWS)
    if not keeps_policy:
        new_parts = "the heads and the core" if learner.agent.core else "the heads"
        log.warning("%s has other actions, so its torso is taken and %s are new", name, new_parts)
    elif not keeps_value:
        log.warning("%s has other tasks, so its torso is taken and the value's head is new", name)


def model_shape(config: Config) -> dict[str, object]:
    """Return the model settings that trained weights depend on, by their keys."""
    return {f"model.{name}": value for name, value in config.model if name not in _FREE_SETTINGS}


def _has_same_actions(source_spec: EnvSpec, spec: EnvSpec) -> bool:
    source_names = [part.name for part in source_spec.action_parts]
    names = [part.name for part in spec.action_parts]
    # If the same parts come in another order, the source's outputs would land on the wrong ones.
    is_reordered = source_names != names and sorted(source_names) == sorted(names)
    return source_spec.actions == spec.actions and not is_reordered


def _flags_to_match(source_config: Config, config: Config, spec: EnvSpec, keeps_value: bool) -> list[str]:
    """Return the flags that would give this run the source's model."""
    needed = model_shape(source_config)
    del needed["model.per_task"]
    if not keeps_value:
        del needed["model.scale_value"]
    if len(spec.inputs) == 1:
        del needed["model.join_inputs"]
    own = model_shape(config)
    return [f"--{key.replace('_', '-')} {value}" for key, value in needed.items() if value != own[key]]


def _load_agent(state: LearnerState, config: Config, spec: EnvSpec) -> Agent:
    with seeded(0):  # Building draws weights, which must not move the run's own generators.
        agent = build_agent(spec, config.model, torch.device("cpu"), state.roles.epsilon_greedy)
    tensors = agent_state(state)
    check_fit(tensors, agent.state_dict())
    agent.load_state_dict(tensors)
    return agent
