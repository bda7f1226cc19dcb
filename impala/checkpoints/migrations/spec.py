"""Converts the `layout` and the `spaces` of a format 1 checkpoint into an `EnvSpec`.

Format 1 did not store how it read an env. It stored an edition, and the rules of that edition:

- Edition 1 recognised no Atari game behind a factory, read an array of four axes as a vector, and put an action of 0
  at 0 in a Box with only one bound.
- Edition 2 reads envs as new runs do. A run was marked with it only where the two editions differ.

The layout's `inputs` show how each observation was read, so only the actions and Atari games need the edition here.
"""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from impala.config.schema import Config
from impala.envs import factory
from impala.envs.actions import UNBOUNDED, describe_actions
from impala.envs.atari.emulator import JOYSTICK, RAM
from impala.envs.atari.ids import parse_atari_id
from impala.envs.inputs import image_axes
from impala.envs.spaces import Space, describe_action_space, describe_observation_space
from impala.errors import UsageError
from impala.spaces import to_gymnasium
from impala.spec import ActionPart, Actions, EnvSpec, Input, Path, SpaceSpec, part_name

_RAW_ATARI_SHAPES = (RAM, (210, 160), (210, 160, 3))


def needs_env(v1_layout: dict[str, Any], v1_spaces: str | None) -> bool:
    """Say whether `migrate_spec` will build the config's env, which may run code that the checkpoint names."""
    return v1_spaces is None and not _is_built_in_atari(v1_layout)


def migrate_spec(v1_layout: dict[str, Any], v1_spaces: str | None, config: Config) -> EnvSpec:
    """Return the spec that reads the env exactly as the stored run did.

    Format 1 did not store the env's agents or its time limit. `check_env` fills those in when the run resumes.
    """
    if _is_built_in_atari(v1_layout):
        return _built_in_atari_spec(v1_layout, config)
    if v1_spaces is None:
        facts = factory.inspect_task(config)
        observations = facts.observation_space
        actions = facts.action_space
    else:
        observations, actions = (_parse_space(description) for description in json.loads(v1_spaces))
    return _spec(v1_layout, observations, actions, config)


def _is_built_in_atari(layout: dict[str, Any]) -> bool:
    return any(item.get("stacked") for item in layout["inputs"].values())


def _built_in_atari_spec(layout: dict[str, Any], config: Config) -> EnvSpec:
    height, width, frames = layout["inputs"]["observation"]["shape"]
    observations = spaces.Box(0, 255, (frames, height, width), np.uint8)
    actions = spaces.Discrete(layout["actions"]["sizes"][0])
    spec = _spec(layout, observations, actions, config)
    return spec.model_copy(update={"is_atari": True})


def _spec(layout: dict[str, Any], observations: Space, actions: Space, config: Config) -> EnvSpec:
    inputs = {name: Input.model_validate(item) for name, item in layout["inputs"].items()}
    edition = layout.get("edition", 1)
    observation_space = _as_compared(describe_observation_space(observations), inputs)
    action_space = describe_action_space(actions)
    _check_spaces_fit(layout, inputs, observation_space, action_space, config)

    flat_actions, action_parts = describe_actions(action_space)
    if edition == 1:
        action_parts = _first_edition_parts(action_parts, action_space)

    axes = {}
    for path, leaf in observation_space.leaves():
        name = part_name(path, "observation")
        if name in inputs and inputs[name].kind == "image" and len(leaf.shape) > 2:
            axes[name] = image_axes(leaf.shape)

    return EnvSpec(
        inputs=inputs,
        actions=flat_actions,
        observation_space=observation_space,
        action_space=action_space,
        image_axes=axes,
        action_parts=action_parts,
        frame_skip=layout.get("frame_skip", 1),
        masked=layout.get("masked", False),
        strict=False,
        tasks=layout.get("tasks", 1),
        group=layout.get("group", 1),
        is_atari=edition > 1 and _was_read_as_atari(layout, observation_space, config),
    )


def _check_spaces_fit(
    layout: dict[str, Any], inputs: dict[str, Input], observations: SpaceSpec, actions: SpaceSpec, config: Config
) -> None:
    """Spaces that came from building the env may have changed since the checkpoint was written."""
    stored_sizes = {name: int(np.prod(item.shape)) for name, item in inputs.items()}
    sizes = {}
    for path, leaf in observations.leaves():
        if leaf.kind != "Ignored":
            sizes[part_name(path, "observation")] = int(np.prod(leaf.shape))
    stored_actions = Actions.model_validate(layout["actions"])
    has_array_actions = all(leaf.kind != "Ignored" for _, leaf in actions.leaves())
    if sizes != stored_sizes or not has_array_actions or describe_actions(actions).actions != stored_actions:
        trained = EnvSpec(inputs=inputs, actions=stored_actions)
        found = f"observations of {observations} and actions of {actions}"
        raise UsageError(f"the checkpoint is for {trained}, but {config.env} has {found}")


def _as_compared(space: SpaceSpec, inputs: dict[str, Input], path: Path = ()) -> SpaceSpec:
    """Mark the bounds of vectors as inexact, because format 1 neither stored them whole nor held an env to them."""
    if space.kind in ("Text", "Sequence"):  # Format 1 did not read these.
        return SpaceSpec(kind="Ignored")
    if space.is_nested:
        children = tuple((key, _as_compared(child, inputs, (*path, key))) for key, child in space.children)
        return space.model_copy(update={"children": children})
    item = inputs.get(part_name(path, "observation"))
    if item is not None and item.kind == "vector":
        return space.model_copy(update={"exact": False})
    return space


def _first_edition_parts(parts: tuple[ActionPart, ...], space: SpaceSpec) -> tuple[ActionPart, ...]:
    """Edition 1 left an entry unscaled unless it had two bounds."""
    leaves = {part_name(path, "action"): to_gymnasium(leaf) for path, leaf in space.leaves()}
    converted = []
    for part in parts:
        box = leaves[part.name]
        if not isinstance(box, spaces.Box):
            converted.append(part)
            continue
        low = box.low.ravel().astype(np.float64)
        high = box.high.ravel().astype(np.float64)
        is_bounded = np.maximum(abs(low), abs(high)) < UNBOUNDED
        offset = np.where(is_bounded, part.offset, 0.0)
        scale = np.where(is_bounded, part.scale, 1.0)
        converted.append(ActionPart(name=part.name, offset=offset.tolist(), scale=scale.tolist()))
    return tuple(converted)


def _was_read_as_atari(layout: dict[str, Any], observations: SpaceSpec, config: Config) -> bool:
    """Format 1 did not store whether a factory's env was an Atari game, so tell from the marks that one leaves."""
    if parse_atari_id(config.env.partition(",")[0]) is not None:
        return True
    if any(item.get("flipped") for item in layout["inputs"].values()):
        return True
    actions = Actions.model_validate(layout["actions"])
    has_joystick = actions.kind == "Discrete" and actions.sizes[0] <= len(JOYSTICK)
    repeats_actions = layout.get("frame_skip", 1) > 1
    return has_joystick and (repeats_actions or observations.shape in _RAW_ATARI_SHAPES)


def _parse_space(description: list[Any]) -> Space:
    match description:
        case ["Dict", children]:
            return spaces.Dict([(key, _parse_space(child)) for key, child in children])
        case ["Tuple", children]:
            return spaces.Tuple([_parse_space(child) for child in children])
        case ["Discrete", count, start]:
            return spaces.Discrete(count, start=start)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
        case ["Box", low, high, shape, dtype]:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)
    return spaces.Space()  # A part that was not read, such as text.
