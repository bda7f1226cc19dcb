"""Turns an observation's raw arrays into what a torso takes."""

import itertools

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce
from impala.spec import Input

_CACHED_NUMBERS = 2**18


class Normalizer(nn.Module):
    """Standardises each element by its mean and variance over the run. Never updated, it scales images to 0–1.

    An image's output is (x − mean) × scale, clamped to ±LIMIT.
    """

    LIMIT = 5.0
    _REACH = 30.0  # Deviations.

    all_reduce = AllReduce()
    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, item: Input, adaptive: bool) -> None:
        super().__init__()
        self._is_image = item.kind == "image"
        self._adaptive = adaptive
        self._may_be_new = True
        self._span = item.span
        # One grey level squared, so that a pixel which never changed does not amplify noise.
        self._floor = (item.span / 255) ** 2 if self._is_image else 1e-8
        self.shape = (item.shape[2], *item.shape[:2]) if self._is_image else item.shape
        self.register_buffer("count", torch.zeros((), dtype=torch.int64), persistent=adaptive)
        self.register_buffer("mean", torch.zeros(item.shape), persistent=adaptive)
        self.register_buffer("variance", torch.full(item.shape, item.span**2), persistent=adaptive)
        self.register_buffer("scale", torch.empty(item.shape), persistent=False)
        self.register_buffer("shift", torch.empty(item.shape), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: module._derive_scale())  # type: ignore[no-untyped-call]
        self._derive_scale()

    @torch.no_grad()
    def update(self, x: Tensor) -> None:  # [N, *shape]
        if not self._adaptive:
            return
        if x.is_floating_point():
            x = self._tamed(x)
        mean = x.mean(0, dtype=torch.float32)
        variance, mean = self.all_reduce.moments((x - mean).square_().mean(0), mean)
        self.count += (rows := len(x) * self.all_reduce.learners)
        share = rows / self.count
        gap = mean - self.mean
        self.variance.lerp_(variance, share).add_(gap.square() * share * (1 - share))
        self.mean.add_(gap * share)
        self._derive_scale()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, *shape]
        # In fp32, for bf16 arithmetic is slower on a CPU, and there in pieces that stay in the cache.
        piece = max(1, _CACHED_NUMBERS // self.mean.numel())
        if x.dtype == torch.uint8 and not (x.is_cpu or torch.compiler.is_compiling()):
            out = self._standardize_at_once(x, dtype)
        elif not x.is_cpu or torch.compiler.is_compiling() or len(x) <= piece:
            out = self._standardize(x).to(dtype)
        else:
            out = torch.empty_like(x, dtype=dtype)
            for source, target in zip(x.split(piece), out.split(piece), strict=True):
                target.copy_(self._standardize(source))
        return out.permute(0, 3, 1, 2) if self._is_image else out

    def _tamed(self, x: Tensor) -> Tensor:
        """Pull outliers in, or one would flatten its feature for good. A lasting change still comes through."""
        middle, spread = self.mean, self.variance.sqrt()
        if self._may_be_new:
            self._may_be_new, is_new = False, self.count == 0
            middle = x.median(0).values.where(is_new, middle)
            spread = (x - middle).abs_().median(0).values.where(is_new, spread)
        # Of a feature that has hardly varied yet, only its size is known.
        reach = self._REACH * spread.where(spread.square() > self._floor, middle.abs().clamp_(min=self._span))
        return x.clamp(middle - reach, middle + reach)

    def _standardize(self, x: Tensor) -> Tensor:
        x = x.to(torch.float32, copy=True)
        if not self._adaptive:
            return x.div_(self._span)
        return x.sub_(self.mean).mul_(self.scale).clamp_(-self.LIMIT, self.LIMIT)

    def _standardize_at_once(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A GPU converts as it reads and writes, and so moves a fifth of the bytes. Only bytes are exact enough."""
        out = torch.addcmul(self.shift, x, self.scale, out=torch.empty_like(x, dtype=dtype))
        return out.clamp_(-self.LIMIT, self.LIMIT) if self._adaptive else out

    def _derive_scale(self) -> None:
        """In place, for a CUDA graph goes on reading the memory that it was captured with."""
        if self._adaptive:
            torch.rsqrt(self.variance + self._floor, out=self.scale)
        else:
            self.scale.fill_(1 / self._span)
        torch.mul(self.mean, -self.scale, out=self.shift)


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, item: Input) -> None:
        super().__init__()
        *offsets, total = itertools.accumulate(item.classes, initial=0)
        self.shape = (total,)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def update(self, x: Tensor) -> None:
        """There is nothing to learn about a one-hot code."""

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, entries]
        return x.new_zeros((x.shape[0], *self.shape), dtype=dtype).scatter_(1, x + self.offsets, 1)
