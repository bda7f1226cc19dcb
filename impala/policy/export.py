"""A policy as an ONNX model."""

import contextlib
import io
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from impala.envs.step_buffer import MASK_KEY
from impala.errors import RunError, UsageError
from impala.policy.env_agent import EnvAgent
from impala.policy.load import Policy


class _Flat(nn.Module):
    """Takes its tensors as one list, and leaves out what an agent with no memory does not use."""

    def __init__(self, agent: EnvAgent, mask_at: int | None) -> None:
        super().__init__()
        self.agent, self._mask_at = agent, mask_at

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        arrays, legal = inputs[: len(self.agent.leaves)], None
        if self._mask_at is not None:
            parts = inputs[self._mask_at].flatten(1).ne(0).split(list(self.agent.actions.spec.discrete), 1)
            legal = torch.cat([part | ~part.any(1, keepdim=True) for part in parts], 1)
        if self.agent.inner.state_size:
            actions, logits, state = self.agent(arrays, *inputs[-2:], legal)
            return *actions, logits, state
        state = torch.zeros(inputs[0].shape[0], self.agent.state_size)
        actions, logits, _ = self.agent(arrays, state[:, 0], state, legal)
        return *actions, logits


def export_onnx(policy: Policy, path: Path) -> dict[str, str]:
    """Write the greedy policy, for any batch size. Return the type and shape of each input."""
    agent = policy._agent
    # A batch of two, for the exporter would take a batch of one to be fixed.
    inputs = {
        key: torch.zeros(2, *leaf.space.shape or (), dtype=getattr(torch, leaf.input.dtype))
        for key, leaf in agent.leaves.items()
    }
    outputs = [*(".".join(map(str, ("action", *part.path))) for part in agent.actions.parts), "logits"]
    reserved = {"reward", "state", "next_state", *outputs}
    inputs = {f"observation.{key}" if key in reserved else key: value for key, value in inputs.items()}
    if (spec := agent.inner.spec).masked:
        inputs.setdefault(MASK_KEY, torch.ones(2, sum(spec.actions.discrete)))
    if agent.inner.state_size:
        inputs |= {"reward": torch.zeros(2), "state": torch.zeros(2, agent.state_size)}
        outputs.append("next_state")

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                _Flat(agent, list(inputs).index(MASK_KEY) if spec.masked else None).eval(),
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
