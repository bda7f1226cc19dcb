"""What a built env says about itself, how that becomes a new run's spec, and whether it fits a stored one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium.vector import VectorEnv

from impala.envs.actions import describe_actions
from impala.envs.atari.detect import atari_frame_skip
from impala.envs.base import metadata
from impala.envs.inputs import describe_inputs
from impala.envs.pettingzoo import is_game, is_pettingzoo
from impala.envs.spaces import (
    ARRAY_SPACES,
    Space,
    brief,
    describe_action_space,
    describe_observation_space,
    is_readable,
    leaves,
)
from impala.envs.vector import columns_per_sub_env
from impala.errors import UsageError
from impala.spec import EnvSpec, part_name


@dataclass(frozen=True)
class EnvFacts:
    """What can be learned about an env without playing it."""

    observation_space: Space
    action_space: Space
    stated_frame_skip: int = 1
    atari_frame_skip: int | None = None  # None unless the env is an Atari game.
    time_limit: int | None = None
    group: int = 1
    is_vector: bool = False
    one_seat: bool = False
    takes_turns: bool = False
    # The observation space and the action space of each agent of a PettingZoo env.
    agent_spaces: Mapping[str, tuple[Space, Space]] = field(default_factory=dict)

    def frame_skip(self, is_atari: bool) -> int:
        if is_atari and self.atari_frame_skip is not None:
            return self.atari_frame_skip
        return self.stated_frame_skip


def inspect_env(env: Any, env_name: str, is_resizable: bool = False, one_seat: bool = False) -> EnvFacts:
    """`is_resizable` says that a vector env can be built with any number of sub-envs. For `one_seat`, see `EnvSpec`."""
    if is_game(env):
        agents = getattr(env, "possible_agents", ())
        if not agents:
            raise UsageError(f"{env_name} should list its agents in `possible_agents`")
        agent_spaces = {str(agent): (env.observation_space(agent), env.action_space(agent)) for agent in agents}
        return EnvFacts(
            *agent_spaces[str(agents[0])],
            time_limit=_time_limit(env),
            group=1 if one_seat else len(agents),
            one_seat=one_seat,
            takes_turns=is_pettingzoo(env, "AECEnv"),
            agent_spaces=agent_spaces,
        )

    is_vector = isinstance(env, VectorEnv)
    group = 1
    if is_vector:
        fewest_sub_envs = 1 if is_resizable else env.num_envs
        group = fewest_sub_envs * columns_per_sub_env(env)
    return EnvFacts(
        observation_space=env.single_observation_space if is_vector else env.observation_space,
        action_space=env.single_action_space if is_vector else env.action_space,
        stated_frame_skip=metadata(env).get("frame_skip", 1),
        atari_frame_skip=atari_frame_skip(env),
        time_limit=_time_limit(env),
        group=group,
        is_vector=is_vector,
    )


def new_spec(facts: EnvFacts, env_name: str, ignored: Sequence[str] = ()) -> EnvSpec:
    """Decide how a new run reads the env. Whether it has a mask is left for the caller to find out."""
    _check_observations(facts.observation_space, env_name, ignored)
    _check_actions(facts.action_space)
    is_atari = facts.atari_frame_skip is not None
    observation_space = describe_observation_space(facts.observation_space, ignored)
    action_space = describe_action_space(facts.action_space)
    inputs, image_axes = describe_inputs(observation_space, is_atari)
    if not inputs:
        raise UsageError(f"with --env-ignore {' '.join(ignored)}, the agent would see nothing of {env_name}")
    actions, action_parts = describe_actions(action_space)
    spec = EnvSpec(
        inputs=inputs,
        actions=actions,
        observation_space=observation_space,
        action_space=action_space,
        image_axes=image_axes,
        ignored=tuple(ignored),
        action_parts=action_parts,
        frame_skip=facts.frame_skip(is_atari),
        is_atari=is_atari,
    )
    _check_agents_alike(facts, spec, env_name)
    return with_grouping(spec, facts)


def with_grouping(spec: EnvSpec, facts: EnvFacts) -> EnvSpec:
    """Take from the env those fields that give no observation and no action its meaning."""
    agents = tuple(facts.agent_spaces)
    if set(agents) == set(spec.agents):
        agents = spec.agents
    grouping = {
        "group": facts.group,
        "agents": agents,
        "one_seat": facts.one_seat,
        "takes_turns": facts.takes_turns,
        "is_vector": facts.is_vector,
        "is_atari": spec.is_atari and facts.atari_frame_skip == spec.frame_skip,
        "time_limit": facts.time_limit,
    }
    return spec.model_copy(update=grouping)


def find_differences(facts: EnvFacts, spec: EnvSpec) -> list[str]:
    """Describe each way in which the env does not fit the spec, as "name: the spec's versus the env's"."""
    found = _space_differences(spec, facts.observation_space, facts.action_space)
    for spaces in facts.agent_spaces.values():
        found += _space_differences(spec, *spaces)
    frame_skip = facts.frame_skip(spec.is_atari)
    # A stored run may not have known that its env is an Atari game.
    was_not_recognized = not spec.strict and spec.frame_skip == facts.stated_frame_skip
    if frame_skip != spec.frame_skip and not was_not_recognized:
        found.append(f"frame skip: {spec.frame_skip} versus {frame_skip}")
    return list(dict.fromkeys(found))


def check_facts(facts: EnvFacts, spec: EnvSpec, env_name: str) -> None:
    """Refuse an env that does not fit the spec."""
    refuse_differences(find_differences(facts, spec), env_name)


def refuse_differences(differences: Sequence[str], env_name: str) -> None:
    if differences:
        listing = "; ".join(differences)
        raise UsageError(f"the env that this run was trained on differs from {env_name} here, in {listing}")


def check_ignored(specs: Sequence[EnvSpec], env_name: str, ignored: Sequence[str]) -> None:
    """Refuse an --env-ignore that leaves out nothing, or that names a part which a stored run reads."""
    read = [name for spec in specs for name in spec.inputs]
    left_out = []
    for spec in specs:
        parts = spec.observation_space.leaves()
        left_out += [part_name(path, "observation") for path, leaf in parts if leaf.kind == "Ignored"]

    for wanted in ignored:
        if any(_is_under(name, [wanted]) for name in read):
            raise UsageError(f"this run was trained to see {wanted}, so --env-ignore cannot leave that out")
        if not (_is_under(wanted, left_out) or any(_is_under(name, [wanted]) for name in left_out)):
            known = ", ".join(dict.fromkeys(read + left_out))
            raise UsageError(f"--env-ignore {wanted} names no part of the observations of {env_name}: {known}")


def _space_differences(spec: EnvSpec, observations: Space, actions: Space) -> list[str]:
    described = describe_observation_space(observations, spec.ignored)
    found = spec.observation_space.differences(described, "observation")
    found += spec.action_space.differences(describe_action_space(actions), "action")

    # A part that is not readable is described as an ignored one, so it has passed so far.
    for path, leaf in leaves(observations):
        name = part_name(path, "observation")
        is_needed = name in spec.inputs or (spec.strict and not _is_under(name, spec.ignored))
        if is_needed and not is_readable(leaf):
            found.append(f"{name}: {spec.inputs.get(name, 'absent')} versus {brief(leaf)}")
    for path, leaf in leaves(actions):
        if not isinstance(leaf, ARRAY_SPACES):
            found.append(f"{part_name(path, 'action')}: {spec.action_space} versus {brief(leaf)}")
    return found


def _is_under(name: str, parents: Sequence[str]) -> bool:
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)


def _check_observations(space: Space, env_name: str, ignored: Sequence[str]) -> None:
    parts = [(part_name(path, "observation"), leaf) for path, leaf in leaves(space)]
    if not any(is_readable(leaf) for _, leaf in parts):
        usable = "Box, Discrete, Text, a Sequence of arrays, or a Dict or Tuple of them"
        raise UsageError(f"cannot learn from observations of {space}; use {usable}")

    parts = [(name, leaf) for name, leaf in parts if not _is_under(name, ignored)]
    _check_names_differ([name for name, _ in parts], "observations")
    unreadable = {name: leaf for name, leaf in parts if not is_readable(leaf)}
    if unreadable:
        listing = " and ".join(f"{name!r}, a {type(leaf).__name__}" for name, leaf in unreadable.items())
        flags = " ".join(f"--env-ignore {name}" for name in [*ignored, *unreadable])
        raise UsageError(
            f"the observations of {env_name} hold {listing}, which the agent cannot learn from; to train without "
            f"that, pass {flags}, or else turn it into a Box or a Discrete with an --env-wrapper"
        )


def _check_actions(space: Space) -> None:
    for path, leaf in leaves(space):
        if not isinstance(leaf, ARRAY_SPACES):
            subject = f"action {part_name(path, '')} is" if path else "actions are"
            raise UsageError(f"the env's {subject} {leaf}; wrap it to take Discrete, MultiDiscrete or Box")
    _check_names_differ([part_name(path, "action") for path, _ in leaves(space)], "actions")


def _check_names_differ(names: Sequence[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{count} parts of the env's {what} are named {name!r}; give them different keys")


def _check_agents_alike(facts: EnvFacts, spec: EnvSpec, env_name: str) -> None:
    for agent, spaces in facts.agent_spaces.items():
        differences = _space_differences(spec, *spaces)
        if differences:
            first = next(iter(facts.agent_spaces))
            raise UsageError(
                f"the agents of {env_name} share one policy, but {first} differs from {agent} in "
                f"{'; '.join(differences)}; pad them with an --env-wrapper, such as SuperSuit's"
            )


def _time_limit(env: Any) -> int | None:
    """Return the limit as Gymnasium states it, or as PettingZoo's own envs do."""
    stated = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    stated = stated or getattr(env.unwrapped, "max_cycles", None)
    return stated if isinstance(stated, int) and stated > 0 else None
