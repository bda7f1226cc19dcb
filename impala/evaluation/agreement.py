"""Checks that the actors and the learner compute the same policy from the same weights.

If they do not, every importance ratio is wrong, and training goes on badly with no other sign.

No fixed tolerance can tell that from rounding: a new policy's logits are about 0.01, and a trained one's may be 100.
So the tolerance is measured, as how far the logits move when the weights are disturbed by a rounding error.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from impala.config.schema import Config
from impala.errors import RunError
from impala.learner.data.buffer import Batch
from impala.nets.agent import Agent, build_agent
from impala.nets.heads import EpsilonGreedy
from impala.spec import ILLEGAL
from impala.system.seeds import seeded
from impala.unroll import ROW_FIELDS, Unroll

# The sample of the batch that is compared.
_SEGMENTS = 16
_SEGMENT_STEPS = 12

# Relative disturbances of the weights. Each is above the rounding that it stands for. TF32 is finer than bfloat16.
_BF16_ROUNDING = 2**-8
_FP32_ROUNDING = 2**-13

_MARGIN = 6  # A gap may be this many times the effect of a disturbance.
_DISTURBANCES = 16  # One can have little effect by chance, so this many are tried before a gap counts as real.
_NEGLIGIBLE = 1e-6


@torch.no_grad()
def check_agreement(agent: Agent, batch: Batch, config: Config) -> float:
    """Raise RunError if the batch's logits are not the agent's. Otherwise return their root-mean-square gap.

    The batch must have been played with the agent's present weights. No generator and no running statistic moves.
    """
    unroll = _sample(batch, is_recurrent=agent.state_size > 0)
    logits = _learner_logits(agent, unroll, config)
    if isinstance(agent.policy, EpsilonGreedy):
        # A Q agent's actors send only which action was best, and not even that while ε is 1. So an actor's
        # computation is repeated here as well.
        repeated = _acting_logits(agent, unroll, config)
        gap = max(_gap(repeated, logits, unroll, agent), _ranking_gap(logits, unroll))
    else:
        gap = _gap(unroll.logits, logits, unroll, agent)
        if any(":" in name for name in (config.model.torso, config.model.encoder, config.model.core)):
            # A serial run's actor is built from the learner's seed, which hides random values that a user's module
            # does not save. `eval` would draw other ones, as this new actor does.
            gap = max(gap, _gap(_acting_logits(agent, unroll, config), logits, unroll, agent))

    for tolerance in _tolerances(agent, unroll, config, logits):
        if gap <= tolerance:
            return gap
    raise RunError(
        f"the actors and the learner disagree: with the same weights their logits differ by {gap:.2g}, where rounding "
        f"explains {tolerance:.2g}. Training would go wrong. {_likely_cause(agent, unroll, config, logits, tolerance)}"
    )


def _sample(batch: Batch, is_recurrent: bool) -> Unroll:
    """Gather a few short segments from all over the batch."""
    buffer = batch.buffer
    # A recurrent agent's segment can start only where the actor kept its state.
    cuts = buffer.states if is_recurrent else max(1, buffer.steps // _SEGMENT_STEPS)
    available = cuts * len(batch.slots)
    chosen = np.random.default_rng(0).permutation(available)[:_SEGMENTS]
    cut, column = np.divmod(chosen, len(batch.slots))
    places = (cut * buffer.steps // cuts, batch.slots[column])
    (index,) = buffer.pick([places], steps=min(_SEGMENT_STEPS, buffer.steps // cuts))
    return buffer.gather(index)


def _tolerances(agent: Agent, unroll: Unroll, config: Config, logits: Tensor) -> Iterator[float]:
    """Yield growing estimates of the gap that rounding explains. Each one after the first costs a forward pass."""
    is_exact = config.fleet.weights == "fp32" and config.model.precision == "fp32" and logits.is_cpu
    rounding = _FP32_ROUNDING if is_exact else _BF16_ROUNDING
    generator = torch.Generator().manual_seed(0)
    tolerance = _NEGLIGIBLE
    yield tolerance
    for _ in range(_DISTURBANCES):
        disturbed = {}
        for name, weights in agent.named_parameters():
            noise = torch.randn(weights.shape, generator=generator).to(weights)
            disturbed[name] = weights * (1 + rounding * noise)
        moved = _gap(_learner_logits(agent, unroll, config, disturbed), logits, unroll, agent)
        tolerance = max(tolerance, _MARGIN * moved)
        yield tolerance


def _learner_logits(
    agent: Agent, unroll: Unroll, config: Config, weights: dict[str, Tensor] | None = None, seed: int = 0
) -> Tensor:
    """Run the agent as training does, but on copies of its buffers, and with random numbers from `seed`."""
    tensors = {name: buffer.clone() for name, buffer in agent.named_buffers()}
    tensors.update(weights or {})
    device = unroll.logits.device
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded(seed))
        if device.type == "cuda":
            stack.enter_context(torch.random.fork_rng([device]))
            torch.cuda.default_generators[device.index].manual_seed(seed)
        if config.model.compile:
            # Compiling again for this one shape would take a minute.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        logits: Tensor = functional_call(agent, tensors, (unroll,)).logits
    return logits


def _acting_logits(agent: Agent, unroll: Unroll, config: Config) -> Tensor:
    """Compute the logits as an actor on this machine would: on the CPU, in acting mode, and a row at a time."""
    rows = unroll.to(torch.device("cpu"))
    actor = _rebuilt(agent, config).for_acting()
    with seeded(1):
        state = rows.state
        logits = []
        for t in range(len(rows.first)):
            row_logits, state = actor.policy_logits(_row(rows, t, state))
            logits.append(row_logits)
    return torch.cat(logits).to(unroll.logits.device)


def _rebuilt(agent: Agent, config: Config) -> Agent:
    """Build the agent again on the CPU, from another seed than the run's, and give it all that a checkpoint holds."""
    with seeded(config.seed ^ 1):
        rebuilt = build_agent(agent.spec, config.model, torch.device("cpu"), isinstance(agent.policy, EpsilonGreedy))
    rebuilt.load_state_dict(agent.state_dict())
    return rebuilt


def _row(unroll: Unroll, t: int, state: Tensor) -> Unroll:
    observation = {key: value[t : t + 1] for key, value in unroll.observation.items()}
    fields = {name: getattr(unroll, name)[t : t + 1] for name in ROW_FIELDS}
    previous_action = unroll.action[t - 1] if t else unroll.previous_action
    return replace(unroll, observation=observation, previous_action=previous_action, state=state, **fields)


def _gap(ours: Tensor, theirs: Tensor, unroll: Unroll, agent: Agent) -> float:
    """Return the root-mean-square difference of two sets of logits, over the steps that training uses."""
    # A Gaussian's log deviations come last. They are plain weights, and their size would hide a gap in tiny means.
    width = agent.spec.actions.logits - agent.spec.actions.continuous
    ours = ours[:-1][unroll.valid][:, :width].clamp(min=ILLEGAL)
    theirs = theirs[:-1][unroll.valid][:, :width].clamp(min=ILLEGAL)
    is_legal = (ours != ILLEGAL) | (theirs != ILLEGAL)
    return _root_mean_square((ours - theirs)[is_legal])


def _ranking_gap(logits: Tensor, unroll: Unroll) -> float:
    """Return how far the learner's logits must move for the actions that ε-greedy actors found best to be best."""
    is_actors_best = unroll.logits == unroll.logits.amax(-1, keepdim=True)
    shortfall = logits.amax(-1) - logits.where(is_actors_best, ILLEGAL).amax(-1)
    return _root_mean_square(shortfall[:-1][unroll.valid]) / 2


def _root_mean_square(values: Tensor) -> float:
    if not values.numel():
        return 0.0
    return float(values.double().square().mean().sqrt())


def _likely_cause(agent: Agent, unroll: Unroll, config: Config, logits: Tensor, tolerance: float) -> str:
    redrawn = _learner_logits(agent, unroll, config, seed=1)
    if _gap(redrawn, logits, unroll, agent) > tolerance:
        return "The network draws random numbers, as Dropout does in training. It must give one output for one input."
    restored = _learner_logits(_rebuilt(agent, config), unroll.to(torch.device("cpu")), config)
    if _gap(restored.to(logits.device), logits, unroll, agent) > tolerance:
        return (
            "The network has values that are not in its state_dict, so no checkpoint would hold them. Keep a random "
            "tensor with `register_buffer`, and a list of layers in an `nn.ModuleList`."
        )
    if _gap(_acting_logits(agent, unroll, config), logits, unroll, agent) > tolerance:
        return (
            "The network computes something else when it acts than when it learns. Its output must depend neither on "
            "`self.training` nor on the other rows of its batch, as BatchNorm's does in training."
        )
    return (
        "An actor on this machine would agree, so the actors probably run other code for the network, or it has "
        "state that is not in its parameters and buffers."
    )
