"""The learner of one process, which turns each batch into gradient steps."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from impala.algorithms.base import Algorithm
from impala.algorithms.registry import find_algorithm, make_agent
from impala.config.schema import Config
from impala.learner.cuda_graph import GraphedStep, TrainStep
from impala.learner.data.buffer import Batch, MinibatchIndex, UnrollBuffer
from impala.learner.data.replay import Replay
from impala.learner.interface import LearnerState, Roles, Weights
from impala.learner.metric_sums import MetricSums, StepMetrics
from impala.learner.roles import bounded_weights
from impala.learner.step import GradientStep
from impala.learner.timing import StageTimer
from impala.nets.agent import check_fit
from impala.nets.all_reduce import AllReduce
from impala.optim.schedules import learning_rate
from impala.spec import EnvSpec
from impala.stats import Progress
from impala.system.seeds import seeded
from impala.unroll import segment_count

_AGENT_PREFIX = "algorithm.agent."

# The numbers that an update reads for the inputs' statistics: a whole batch of vectors, or about 70 Atari stacks.
_STATISTICS_BUDGET = 2**21


def _never() -> bool:
    return False


class LocalLearner:
    """Implements `Learner`. `make_learner` builds one."""

    def __init__(
        self,
        algorithm: Algorithm,
        config: Config,
        device: torch.device,
        all_reduce: AllReduce,
        timer: StageTimer,
        roles: Roles | None,
    ) -> None:
        self.algorithm = algorithm
        self.agent = algorithm.agent
        self.step = GradientStep(algorithm, config, device, all_reduce, roles)
        self._config = config
        self._timer = timer
        self._bounded_in_agent = bounded_weights(self.agent)
        self._random = np.random.default_rng(config.seed)
        self._replay = Replay(config, self._random, all_reduce) if config.replay.ratio else None
        self._train: TrainStep = self._gather_and_step
        if config.optim.cuda_graph and device.type == "cuda":
            self._train = GraphedStep(self._gather_and_step, self.step.nets, timer)

    def update(self, batch: Batch, progress: Progress, should_stop: Callable[[], bool] = _never) -> MetricSums:
        """Take a gradient step on each minibatch of a batch, or fewer if `should_stop` says so after one."""
        with self._timer.timing("gather"):
            self._update_statistics(batch)
            minibatches = self.minibatches(self._replay.mix(batch) if self._replay else batch)
        lr = learning_rate(self._config, progress.frames, progress.warm_up)
        self.step.begin_batch(batch, progress.frames, lr)

        metrics = MetricSums()
        for minibatch in minibatches:
            metrics += MetricSums.of_step(self._train(batch.buffer, minibatch), lr)
            if should_stop():
                break
        return metrics

    def weights(self) -> Weights:
        return Weights(dict(self.agent.state_dict()), self._bounded_in_agent)

    def state(self) -> LearnerState:
        """Name every tensor that training changes. They are the live tensors, not copies."""
        tensors = dict(self.step.nets.state_dict())
        for kind, values in self.step.optimizer.state.items():
            for name, value in values.items():
                tensors[f"optimizer.{kind}.{name}"] = value
        return LearnerState(tensors, self.step.roles)

    def restore(self, state: LearnerState) -> None:
        live = self.state().tensors
        check_fit(state.tensors, live)
        for name, tensor in live.items():
            tensor.copy_(state.tensors[name])
        # Loading runs the hooks by which modules derive whatever they do not save.
        self.step.nets.load_state_dict(self.step.nets.state_dict())
        if self._replay:
            self._replay.forget()  # It may hold the cause of a divergence.

    def minibatches(self, batch: Batch) -> list[MinibatchIndex]:
        """Cut the unrolls into segments, and shuffle those into minibatches anew for each pass.

        Segments mix more envs and more moments in a minibatch than whole unrolls would.
        """
        optim = self._config.optim
        buffer = batch.buffer
        unrolls = len(batch.slots)
        # With a core, a segment has to start where the actor kept its recurrent state.
        per_unroll = buffer.states if self.agent.state_size else segment_count(buffer.steps, optim.segment)
        segments = per_unroll * unrolls
        per_pass = min(segments, max(1, round(buffer.steps * unrolls / optim.minibatch)))

        places = []
        for _ in range(optim.passes):
            for chosen in np.array_split(self._random.permutation(segments), per_pass):
                segment, unroll = np.divmod(chosen, unrolls)
                first_rows = segment * buffer.steps // per_unroll
                places.append((first_rows, batch.slots[unroll]))
        return buffer.pick(places, steps=math.ceil(buffer.steps / per_unroll))

    def _gather_and_step(self, buffer: UnrollBuffer, index: MinibatchIndex) -> StepMetrics:
        with self._timer.timing("gather"):
            minibatch = buffer.gather(index)
        with self._timer.timing("step"):
            return self.step(minibatch)

    def _update_statistics(self, batch: Batch) -> None:
        """Show the normalisers as many of the batch's rows as the budget allows."""
        buffer = batch.buffer
        unrolls = len(batch.slots)
        rows = (buffer.steps + 1) * unrolls
        largest_input = max(math.prod(item.shape) for item in self.agent.spec.inputs.values())
        # The stride is odd, because an even one would keep to the same few envs.
        stride = (rows * largest_input // _STATISTICS_BUDGET) | 1
        row, unroll = np.divmod(np.arange(0, rows, stride), unrolls)
        [index] = buffer.pick([(row, batch.slots[unroll])], steps=0)
        self.agent.inputs.update(buffer.gather(index))


def make_learner(
    config: Config,
    spec: EnvSpec,
    device: torch.device,
    *,
    roles: Roles | None = None,
    all_reduce: AllReduce | None = None,
    timer: StageTimer | None = None,
) -> LocalLearner:
    """Build a learner whose first weights follow from `config.seed`.

    Give it the `roles` of the checkpoint that it will restore, and an `all_reduce` if it trains with other learners.
    """
    all_reduce = all_reduce or AllReduce()
    torch.set_num_threads(1)  # With more threads, the first weights would round differently on different machines.
    if device.type == "cuda" and config.model.precision == "fp32":
        # TF32 rounds to 10 bits. It is the default for convolutions, and a user's module may turn it on for matrices.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    with seeded(config.seed):
        algorithm_type = find_algorithm(config.algo)
        settings = algorithm_type.Settings.model_validate(config.loss)
        algorithm = algorithm_type(make_agent(config, spec, device, all_reduce), settings)
        return LocalLearner(algorithm, config, device, all_reduce, timer or StageTimer(), roles)


def agent_state(state: LearnerState) -> dict[str, Tensor]:
    """Return the part of a learner's state that is its agent's state dict."""
    return {
        name.removeprefix(_AGENT_PREFIX): tensor
        for name, tensor in state.tensors.items()
        if name.startswith(_AGENT_PREFIX)
    }


def only_agent(state: LearnerState) -> LearnerState:
    """Drop the tensors that only training needs, such as the optimiser's."""
    tensors = {name: tensor for name, tensor in state.tensors.items() if name.startswith(_AGENT_PREFIX)}
    return LearnerState(tensors, state.roles.model_copy(update={"agent_only": True}))
