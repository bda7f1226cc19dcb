"""Turns a batch into gradient steps, and keeps their figures on the device until they are asked for."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator

import numpy as np
import torch
from torch import Tensor

from impala.algorithms.base import Algorithm
from impala.checkpoints.format import check_fit
from impala.config.schema import Config, OptimConfig
from impala.errors import Diverged
from impala.learner.cuda_graph import Graphed
from impala.learner.data.buffer import Batch, MinibatchIndex, UnrollBuffer
from impala.learner.data.replay import Replay
from impala.learner.divergence import check_sound
from impala.learner.step import SPREADS, GradientStep, StepMetrics
from impala.learner.timing import StageTimer
from impala.nets.all_reduce import AllReduce
from impala.unroll import segment_count

_STATISTICS_BUDGET = 2**21  # Numbers read for each update: all of a batch of vectors, about 70 Atari stacks.
_FRESH_LAG, _STALE_LAG = 2, 6
_VALUE_MEAN = "value_mean"  # Earlier releases saved none, and took the scale around zero.


class LocalLearner:
    def __init__(self, algorithm: Algorithm, config: Config, device: torch.device, saved: Container[str] = ()) -> None:
        self.algorithm = algorithm
        self.agent = algorithm.agent
        self.step = GradientStep(algorithm, config, device, saved)
        self.timer = StageTimer()
        if config.model.compile:
            self.agent.compile_torsos()
        graphed = config.optim.cuda_graph and device.type == "cuda"
        self._train = Graphed(self._gather_and_step, self.step.nets, self.timer) if graphed else None
        self._optim = config.optim
        self._total_frames = config.frames
        self._shuffler = np.random.default_rng(config.seed)
        self._replay = Replay(config, self._shuffler) if config.replay.ratio else None
        self.lr = 0.0  # Of the last update.
        self.ramp = 0, 0, 0.0  # A warm-up's first frame, length and first rate.
        self._sums: dict[tuple[str, ...], Tensor] = {}  # By their names, which a user's loss may vary.
        self._steps: Counter[tuple[str, ...]] = Counter()

    def join(self, all_reduce: AllReduce) -> None:
        """Take every step together with other learners."""
        for part in (self.step, *self.step.nets.modules()):
            if isinstance(getattr(part, "all_reduce", None), AllReduce):
                vars(part)["all_reduce"] = all_reduce

    def update(self, batch: Batch, frames: int, lag: float = 0.0) -> Iterator[None]:
        """Train on a batch, given the frames trained on before it, and its lag. Yields after each gradient step."""
        with self.timer.timing("gather"):
            self.agent.observe(batch.buffer.gather(self._sample(batch)))
            minibatches = self.deal(self._replay.mix(batch, self.step.all_reduce.has_data) if self._replay else batch)
        if self._optim.follow_lag:
            lag += self._replay.added_lag(batch.buffer) if self._replay else 0
            self.step.allow_for_lag(min(1.0, max(0.0, (lag - _FRESH_LAG) / (_STALE_LAG - _FRESH_LAG))))
        self.algorithm.begin_batch(frames)
        self.lr = self._rate(frames)
        self.step.lr.fill_(self.lr)
        for picks in minibatches:
            names, values = (self._train or self._gather_and_step)(batch.buffer, picks)
            self._sums[names] = values + self._sums.get(names, 0)
            self._steps[names] += 1
            yield

    def metrics(self) -> dict[str, float]:
        """Return the means since the last call, after a `check`."""
        self.check()
        sums, steps, self._sums, self._steps = self._sums, self._steps, {}, Counter()
        totals: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for names, tensor in sums.items():
            for name, value in zip((*names, "grad_norm"), tensor.tolist(), strict=False):
                totals[name] += value
                counts[name] += steps[names]
        means = {name: total / counts[name] for name, total in totals.items()} | ({"lr": self.lr} if sums else {})
        if means.keys() >= set(SPREADS.values()):
            whole, unexplained = (max(0.0, means.pop(square) - means[name] ** 2) for name, square in SPREADS.items())
            # Targets that are all but equal leave nothing to explain.
            means["explained_variance"] = 1 - unexplained / max(whole, (0.03 * means["value_target"]) ** 2, 1e-20)
        return means

    def check(self) -> None:
        """Wait for the device, and raise if training has diverged."""
        if not all(tensor[len(names) :].isfinite().all() for names, tensor in self._sums.items()):
            raise Diverged("the gradient is not finite")
        if self._sums:
            check_sound(self.state())

    def warm_up(self, frames: int, lr: float) -> int:
        """Rise from `lr` to the scheduled rate, from `frames` on. Return the frames that it takes."""
        self.ramp = frames, max(1, min(self._total_frames - frames, frames) // 10), lr
        return self.ramp[1]

    def state(self) -> dict[str, Tensor]:
        """Name every tensor that training changes. They are the live ones, not copies."""
        state = dict(self.step.nets.state_dict())
        for kind, values in self.step.optimizer.state.items():
            state |= {f"optimizer.{kind}.{name}": value for name, value in values.items()}
        return state | ({_VALUE_MEAN: self.agent.value.mean} if self.agent.value.adaptive else {})

    def restore(self, saved: dict[str, Tensor]) -> None:
        state, self._sums, self._steps = self.state(), {}, Counter()
        saved = {name: torch.zeros(()) for name in state.keys() & {_VALUE_MEAN}} | saved
        check_fit(saved, state)
        if self._replay:
            self._replay.forget()  # It may hold the cause of a divergence.
        for name, value in state.items():
            value.copy_(saved[name])
        self.step.nets.load_state_dict(self.step.nets.state_dict())  # So that modules derive what they do not save.

    def deal(self, batch: Batch) -> list[MinibatchIndex]:
        """Deal every pass out in short runs of steps: they mix more envs and moments than whole unrolls do."""
        buffer, width = batch.buffer, len(batch.slots)
        cuts = buffer.states if self.agent.state_size else segment_count(buffer.steps, self._optim.segment)
        segments = cuts * width
        count = min(segments, max(1, round(buffer.steps * width / self._optim.minibatch)))
        orders = (self._shuffler.permutation(segments) for _ in range(self._optim.passes))
        hands = (hand for order in orders for hand in np.array_split(order, count))
        places = [(hand // width * buffer.steps // cuts, batch.slots[hand % width]) for hand in hands]
        return buffer.pick(places, steps=math.ceil(buffer.steps / cuts))

    def _gather_and_step(self, buffer: UnrollBuffer, picks: MinibatchIndex) -> StepMetrics:
        with self.timer.timing("gather"):
            minibatch = buffer.gather(picks)
        with self.timer.timing("step"):
            return self.step(minibatch)

    def _sample(self, batch: Batch) -> MinibatchIndex:
        """Pick the rows for the inputs' statistics. An even stride would keep to the same few envs."""
        rows = (batch.buffer.steps + 1) * len(batch.slots)
        largest = max(math.prod(item.shape) for item in self.agent.spec.inputs.values())
        row, env = np.divmod(np.arange(0, rows, rows * largest // _STATISTICS_BUDGET | 1), len(batch.slots))
        return batch.buffer.pick([(row, batch.slots[env])], steps=0)[0]

    def _rate(self, frames: int) -> float:
        rate, (began, length, lr) = scheduled_rate(self._optim, frames, self._total_frames), self.ramp
        return rate if frames >= began + length else min(rate, lr + (rate - lr) * (frames - began) / length)


def scheduled_rate(optim: OptimConfig, frames: int, total: int) -> float:
    left = max(0.0, 1 - frames / total)
    share = {"constant": 1, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}[optim.schedule]
    return optim.lr * share / math.sqrt(1 + frames / (optim.decay_frames or math.inf))
