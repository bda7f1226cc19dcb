"""Writes a checkpoint's greedy policy as an ONNX model."""

import contextlib
import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from impala import __version__
from impala.checkpoints.format import Checkpoint
from impala.envs.atari.ids import parse_atari_id
from impala.envs.masks import MASK_KEY
from impala.envs.multitask import task_names
from impala.errors import RunError, UsageError
from impala.policy.env_agent import EnvAgent, EnvStep
from impala.policy.frozen import frozen_agent
from impala.policy.load import needs_task
from impala.policy.public import public_config
from impala.spec import STACK

_EXAMPLE_BATCH = 2  # The exporter would take a batch axis of size 1 to be fixed.
_ATARI_SCREEN = {"grayscale": True, "resize": "area", "stack": STACK, "order": "oldest first", "padding": "zeros"}


class _OnnxPolicy(nn.Module):
    """Takes its inputs as one list, and leaves out those that the agent does not use."""

    def __init__(self, policy: EnvAgent) -> None:
        super().__init__()
        self.policy = policy
        self.output_names = [".".join(map(str, ("action", *part.path))) for part in policy.actions.parts]
        self.output_names.append("logits")

        # The name of the input that holds each part of the observation.
        self._input_names: dict[str, str] = {}
        self.example_inputs: dict[str, Tensor] = {}
        reserved = {"reward", "state", "next_state", *self.output_names}
        for name, part in policy.observations.parts.items():
            input_name = f"observation.{name}" if name in reserved else name
            dtype = getattr(torch, part.input.dtype)
            self._input_names[name] = input_name
            self.example_inputs[input_name] = torch.zeros(_EXAMPLE_BATCH, *part.shape, dtype=dtype)

        spec = policy.agent.spec
        if spec.masked and MASK_KEY not in self.example_inputs:
            self.example_inputs[MASK_KEY] = torch.ones(_EXAMPLE_BATCH, sum(spec.actions.discrete))
        if policy.is_recurrent:
            self.example_inputs["reward"] = torch.zeros(_EXAMPLE_BATCH)
            self.example_inputs["state"] = torch.zeros(_EXAMPLE_BATCH, policy.state_size)
            self.output_names.append("next_state")

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        named = dict(zip(self.example_inputs, inputs, strict=True))
        observation = {name: named[input_name] for name, input_name in self._input_names.items()}
        legal = self._legal(named[MASK_KEY]) if self.policy.agent.spec.masked else None
        if self.policy.is_recurrent:
            actions, logits, state = self.policy(EnvStep(observation, named["reward"], named["state"], legal))
            return *actions, logits, state
        state = torch.zeros(inputs[0].shape[0], self.policy.state_size)
        actions, logits, _ = self.policy(EnvStep(observation, state[:, 0], state, legal))
        return *actions, logits

    def _legal(self, mask: Tensor) -> Tensor:
        """As in training, a choice whose mask allows nothing is allowed everything."""
        choices = mask.flatten(1).ne(0).split(list(self.policy.agent.spec.actions.discrete), 1)
        return torch.cat([legal | ~legal.any(1, keepdim=True) for legal in choices], 1)


def export_onnx(checkpoint: Checkpoint, path: Path, task: int = 0) -> dict[str, str]:
    """Write the greedy policy, for any batch size. Return the type and shape of each input."""
    module = _OnnxPolicy(EnvAgent(frozen_agent(checkpoint), task)).eval()
    model = _trace(module)
    _remove_annotations(model)
    metadata = model_metadata(checkpoint)
    if needs_task(checkpoint):
        metadata["env"] = task_names(metadata["env"])[task]
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.SerializeToString())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return {name: _describe(example) for name, example in module.example_inputs.items()}


def model_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Say what the model plays, and what must be done to the env to get its inputs. The model does the rest."""
    config = public_config(checkpoint.config)
    spec = checkpoint.spec
    preprocessing: dict[str, Any] = {"frame_skip": spec.frame_skip, "wrappers": config.env_wrapper}
    if parse_atari_id(task_names(config.env)[0]):
        preprocessing["atari"] = config.atari.model_dump(exclude={"life_loss_terminal"})
        if any(item.stacked or item.flipped for item in spec.inputs.values()):
            preprocessing["screen"] = _ATARI_SCREEN | {"max_pool": min(2, config.atari.frame_skip)}
    return {
        "impala_version": __version__,
        "env": config.env,
        "env_args": json.dumps(config.env_args, default=str),
        "preprocessing": json.dumps(preprocessing),
        "spec": spec.model_dump_json(),
    }


def _trace(module: _OnnxPolicy) -> Any:
    inputs = module.example_inputs
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                module,
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=module.output_names,
                dynamic_shapes=([{0: "batch"} for _ in inputs],),
                dynamo=True,
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunError(f"this model cannot be exported: {str(error.__cause__ or error)[:500]}") from error
    assert program is not None
    return program.model_proto


def _remove_annotations(message: Any) -> None:
    """Clear the exporter's notes from an ONNX message and all that it holds.

    They include a stack trace for each node, with absolute paths and lines of source, and model files get published.
    """
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            children = [value] if hasattr(value, "ListFields") else value
            for child in children:
                _remove_annotations(child)


def _describe(example: Tensor) -> str:
    dtype = str(example.dtype).removeprefix("torch.")
    axes = ", ".join(["batch", *map(str, example.shape[1:])])
    return f"{dtype} [{axes}]"
