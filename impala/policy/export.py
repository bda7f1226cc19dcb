"""A policy as an ONNX model."""

import contextlib
import io
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from impala.errors import RunError, UsageError
from impala.policy.load import EnvAgent, Policy


class _Flat(nn.Module):
    """Takes its tensors as one list, and leaves out what an agent with no memory does not use."""

    def __init__(self, agent: EnvAgent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        if self.agent.inner.state_size:
            return tuple(self.agent(inputs[:-2], *inputs[-2:]))
        state = torch.zeros(inputs[0].shape[0], self.agent.state_size)
        return tuple(self.agent(inputs, state[:, 0], state)[:2])


def export_onnx(policy: Policy, path: Path) -> dict[str, str]:
    """Write the greedy policy, for any batch size. Return the type and shape of each input."""
    agent = policy._agent
    # A batch of two, for the exporter would take a batch of one to be fixed.
    inputs = {
        key: torch.zeros(2, *leaf.space.shape or (), dtype=getattr(torch, leaf.input.dtype))
        for key, leaf in agent.leaves.items()
    }
    reserved = {"reward", "state", "action", "logits", "next_state"}
    inputs = {f"observation.{key}" if key in reserved else key: value for key, value in inputs.items()}
    outputs = ["action", "logits"]
    if agent.inner.state_size:
        inputs |= {"reward": torch.zeros(2), "state": torch.zeros(2, agent.state_size)}
        outputs.append("next_state")

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                _Flat(agent).eval(),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=([{0: "batch"} for _ in inputs],),
                dynamo=True,
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunError(f"this model cannot be exported: {str(error.__cause__ or error)[:500]}") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(program.model_proto.SerializeToString())  # type: ignore[union-attr]
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return {
        name: f"{str(value.dtype).removeprefix('torch.')} [{', '.join(map(str, ('batch', *value.shape[1:])))}]"
        for name, value in inputs.items()
    }
