"""Turns an observation's raw arrays into what a torso takes."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce
from impala.nets.real_rows import RealRows
from impala.nets.task_statistics import TaskRows
from impala.spec import TASK, Input
from impala.unroll import Unroll

_CACHED_NUMBERS = 2**18  # About as many floats as stay in a CPU's cache.
_OUTLIER_DEVIATIONS = 30.0


class Reader(nn.Module):
    """Turns one raw input, [N, ...], into what a torso takes. This base class passes it on as it is."""

    shape: tuple[int, ...] = ()  # Of the output, for one observation.
    method = ""  # What it does, in a few words for the user.

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x


class Inputs(nn.ModuleList):
    """A normaliser for each input of an observation, or a one-hot code if the input is discrete.

    Images of bytes have statistics for each of `tasks`.
    """

    def __init__(self, specs: dict[str, Input], adaptive: bool, all_reduce: AllReduce, tasks: int = 1) -> None:
        super().__init__([_make_normalizer(spec, adaptive, all_reduce, tasks) for spec in specs.values()])
        self.specs = specs

    def __iter__(self) -> Iterator[Reader]:
        return super().__iter__()  # type: ignore[return-value]

    def update(self, unroll: Unroll) -> None:
        """Add an unroll's observations to the running statistics."""
        for key, part in zip(self.specs, self, strict=True):
            x = unroll.observation[key].flatten(0, 1)
            if isinstance(part, TaskNormalizer):
                part.update_tasks(x, unroll.real.flatten(), unroll.observation[TASK].flatten())
            elif isinstance(part, Normalizer):
                part.update(x, unroll.real.flatten())

    def limit_count(self, rows: int) -> None:
        """Let the statistics so far weigh no more than `rows` observations."""
        for part in self:
            if isinstance(part, Normalizer):
                part.limit_count(rows)


def _make_normalizer(spec: Input, adaptive: bool, all_reduce: AllReduce, tasks: int) -> Reader:
    match spec.kind:
        case "image" if adaptive and tasks > 1 and spec.dtype == "uint8":
            return TaskNormalizer(spec, all_reduce, tasks)
        case "discrete":
            return OneHot(spec)
        case "text":
            return Reader()
        case "sequence":
            return ItemNormalizer(spec, adaptive, all_reduce)
    return Normalizer(spec, adaptive, all_reduce)


class Normalizer(Reader):
    """Standardises each element by its mean and variance over the run, and clamps the result to ±LIMIT.

    If it is not `adaptive`, it only scales images to the range from 0 to 1.
    """

    LIMIT = 5.0

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor  # 1 ÷ the deviation
    shift: Tensor  # −mean × scale

    def __init__(self, spec: Input, adaptive: bool, all_reduce: AllReduce, task_axis: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._is_image = spec.kind == "image"
        self._adaptive = adaptive
        self._all_reduce = all_reduce
        self._may_be_empty = True  # Known on the host, because reading `count` would wait for the device.
        self._span = spec.span
        # An image's floor is one grey level squared, so that a pixel which never changed does not amplify noise.
        self._variance_floor = (spec.span / 255) ** 2 if self._is_image else 1e-8
        self.shape = (spec.shape[2], *spec.shape[:2]) if self._is_image else spec.shape
        self.method = "normalised" if adaptive else "not normalised"

        shape = (*task_axis, *spec.shape)
        self.register_buffer("count", torch.zeros(task_axis, dtype=torch.int64), persistent=adaptive)
        self.register_buffer("mean", torch.zeros(shape), persistent=adaptive)
        self.register_buffer("variance", torch.full(shape, spec.span**2), persistent=adaptive)
        self.register_buffer("scale", torch.empty(shape), persistent=False)
        self.register_buffer("shift", torch.empty(shape), persistent=False)
        self.register_load_state_dict_post_hook(Normalizer._after_loading)  # type: ignore[no-untyped-call]
        self._derive_scale()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, *shape]
        is_plain_cpu = x.is_cpu and not torch.compiler.is_compiling()
        piece_rows = max(1, _CACHED_NUMBERS // self.mean.numel())
        if x.dtype == torch.uint8 and not (x.is_cpu or torch.compiler.is_compiling()):
            out = self._standardize_at_once(x, dtype)
        elif is_plain_cpu and len(x) > piece_rows:
            # A CPU is faster in pieces that stay in its cache.
            out = torch.empty_like(x, dtype=dtype)
            for source, target in zip(x.split(piece_rows), out.split(piece_rows), strict=True):
                target.copy_(self._standardize(source))
        else:
            out = self._standardize(x).to(dtype)
        return out.permute(0, 3, 1, 2) if self._is_image else out

    @torch.no_grad()
    def update(self, x: Tensor, real: Tensor) -> None:  # [N, *shape] and [N]
        """Add the real observations to the running mean and variance."""
        if not self._adaptive:
            return
        rows = RealRows(real, self._all_reduce)
        if x.is_floating_point():
            x = self._clamp_outliers(x, rows)
        x = x.to(torch.float32, copy=True)
        mean = rows.mean(x)
        self._add(rows.count, mean, rows.mean(x.sub_(mean).square_()))

    def limit_count(self, rows: int) -> None:
        self.count.clamp_(max=rows)

    def _add(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        self.count += count
        share = self.count.clamp(min=1).reciprocal() * count
        share = share.view(count.shape + (1,) * (mean.ndim - count.ndim))
        gap = mean - self.mean
        self.variance.lerp_(variance, share).add_(gap.square() * share * (1 - share))
        self.mean.add_(gap * share)
        self._derive_scale()

    def _clamp_outliers(self, x: Tensor, rows: RealRows) -> Tensor:
        """Pull outliers in, because a single one would flatten its feature for good. A lasting change gets through."""
        middle = self.mean
        spread = self.variance.sqrt()
        if self._may_be_empty:
            # With no statistics yet, the median and the median deviation stand in for them.
            self._may_be_empty = False
            is_empty = self.count == 0
            middle = _median(x, rows).where(is_empty, middle)
            spread = _median((x - middle).abs_(), rows).where(is_empty, spread)
        # Of a feature that has hardly varied yet, only the size is known.
        size = middle.abs().clamp_(min=self._span)
        reach = _OUTLIER_DEVIATIONS * spread.where(spread.square() > self._variance_floor, size)
        return x.clamp(middle - reach, middle + reach)

    def _standardize(self, x: Tensor) -> Tensor:
        """Compute in float32, because bfloat16 arithmetic is slower on a CPU."""
        x = x.to(torch.float32, copy=True)
        if not self._adaptive:
            return x.div_(self._span)
        return x.sub_(self.mean).mul_(self.scale).clamp_(-self.LIMIT, self.LIMIT)

    def _standardize_at_once(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Let a GPU convert as it reads and writes, which moves a fifth of the bytes.

        This form is exact enough only for inputs that are bytes.
        """
        out = torch.addcmul(self.shift, x, self.scale, out=torch.empty_like(x, dtype=dtype))
        return out.clamp_(-self.LIMIT, self.LIMIT) if self._adaptive else out

    def _after_loading(self, _: object) -> None:
        self._may_be_empty = True
        self._derive_scale()

    def _derive_scale(self) -> None:
        """Work in place, because a CUDA graph goes on reading the memory that it was captured with."""
        if self._adaptive:
            torch.rsqrt(self.variance + self._variance_floor, out=self.scale)
        else:
            self.scale.fill_(1 / self._span)
        torch.mul(self.mean, -self.scale, out=self.shift)


class TaskNormalizer(Normalizer):
    """Standardises images of bytes by their own task's statistics. `forward` takes what `standardize` returns."""

    def __init__(self, spec: Input, all_reduce: AllReduce, tasks: int) -> None:
        super().__init__(spec, adaptive=True, all_reduce=all_reduce, task_axis=(tasks,))
        self.method = "normalised for each task"

    def standardize(self, x: Tensor, task: Tensor) -> Tensor:  # [T+1, B, *shape] and [B]
        return torch.addcmul(self.shift[task], x, self.scale[task]).clamp_(-self.LIMIT, self.LIMIT)

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype).permute(0, 3, 1, 2)

    @torch.no_grad()
    def update_tasks(self, x: Tensor, real: Tensor, task: Tensor) -> None:  # [N, *shape], [N] and [N]
        rows = TaskRows(task, real, len(self.count), self._all_reduce)
        x = x.float()
        mean = rows.mean(x)
        self._add(rows.count, mean, rows.mean(x.sub_(mean[task]).square_()))


class ItemNormalizer(Normalizer):
    """Standardises the items of a sequence. They share their statistics, in which the padding does not count."""

    def __init__(self, spec: Input, adaptive: bool, all_reduce: AllReduce) -> None:
        super().__init__(spec.model_copy(update={"shape": (spec.shape[1] - 1,)}), adaptive, all_reduce)

    def update(self, x: Tensor, real: Tensor) -> None:  # [N, rows, 1 + numbers] and [N]
        is_item = (x[..., 0] != 0) & real[:, None]
        super().update(x[..., 1:].flatten(0, 1), is_item.flatten())


def _median(x: Tensor, rows: RealRows) -> Tensor:
    """Return the median of the real rows, or zeros if there are none."""
    return x.where(rows.mask(x), torch.nan).nanmedian(0).values.nan_to_num()


class OneHot(Reader):
    """Gives each entry of a discrete input a one-hot code, and lays the codes end to end."""

    offsets: Tensor

    def __init__(self, spec: Input) -> None:
        super().__init__()
        *offsets, total = itertools.accumulate(spec.classes, initial=0)
        self.shape = (total,)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, entries]
        codes = x.new_zeros((x.shape[0], *self.shape), dtype=dtype)
        return codes.scatter_(1, x + self.offsets, 1)
