"""Turns an observation's raw arrays into what a torso takes."""

import itertools

import torch
from torch import Tensor, nn

from impala.layout import Input

_CACHED_NUMBERS = 2**18
_STATISTICS_BUDGET = 2**21  # Numbers read for each update: all of a batch of vectors, about 70 Atari stacks.


class Normalizer(nn.Module):
    """Standardises each element by its mean and variance over the run. Never updated, it scales images to 0–1."""

    LIMIT = 5.0

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, item: Input, adaptive: bool) -> None:
        super().__init__()
        self._is_image = item.kind == "image"
        self._adaptive = adaptive
        self._span = item.span
        # One grey level squared, so that a pixel which never changed does not amplify noise.
        self._floor = (item.span / 255) ** 2 if self._is_image else 1e-8
        self.shape = (item.shape[2], *item.shape[:2]) if self._is_image else item.shape
        self.register_buffer("count", torch.zeros((), dtype=torch.int64), persistent=adaptive)
        self.register_buffer("mean", torch.zeros(item.shape), persistent=adaptive)
        self.register_buffer("variance", torch.full(item.shape, item.span**2), persistent=adaptive)
        self.register_buffer("scale", None, persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: module._derive_scale())  # type: ignore[no-untyped-call]
        self._derive_scale()

    @torch.no_grad()
    def update(self, x: Tensor) -> None:  # [N, *shape]
        if not self._adaptive:
            return
        # An odd stride visits every env, where an even one would keep to the same few columns.
        sample = x[:: x.numel() // _STATISTICS_BUDGET | 1].float()
        mean = sample.mean(0)
        variance = (sample - mean).square_().mean(0)
        self.count += len(sample)
        share = len(sample) / self.count
        gap = mean - self.mean
        self.variance.lerp_(variance, share).add_(gap.square() * share * (1 - share))
        self.mean.add_(gap * share)
        self._derive_scale()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, *shape]
        # In fp32, for bf16 arithmetic is slower on a CPU, and there in pieces that stay in the cache.
        piece = max(1, _CACHED_NUMBERS // self.mean.numel())
        if not x.is_cpu or torch.compiler.is_compiling() or len(x) <= piece:
            out = self._standardize(x).to(dtype)
        else:
            out = torch.empty_like(x, dtype=dtype)
            for source, target in zip(x.split(piece), out.split(piece), strict=True):
                target.copy_(self._standardize(source))
        return out.permute(0, 3, 1, 2) if self._is_image else out

    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        """An image's output is (x − mean) × scale, clamped to ±LIMIT."""
        return self.mean, self.scale if self._adaptive else torch.full_like(self.mean, 1 / self._span)

    def _standardize(self, x: Tensor) -> Tensor:
        x = x.to(torch.float32, copy=True)
        if not self._adaptive:
            return x.div_(self._span)
        return x.sub_(self.mean).mul_(self.scale).clamp_(-self.LIMIT, self.LIMIT)

    def _derive_scale(self) -> None:
        self.scale = (self.variance + self._floor).rsqrt()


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
