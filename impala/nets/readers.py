"""Readers turn an input that is more than a list of amounts into what a torso takes: codes, grids, text and sequences.

Like a normaliser, a reader is called with the raw input and a dtype, and has the `shape` of its output.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from impala.nets.normalizers import Reader
from impala.nets.torsos import GRID_TORSOS, orthogonal
from impala.spec import Codes, Grid, Input

_CELL_FEATURES = 16
_ITEM_FEATURES = 64
_PLACES = 16  # An item knows its place if it is among this many at either end of its sequence.

# A Box of bytes may hold codes or brightnesses. Codes count up from zero, so only the lowest bytes start with random
# embeddings. Those of the rest start at zero, and so add no noise to a small picture.
_BYTES = Codes(0, 256)
_LIKELY_CODES = 32


def make_reader(spec: Input, normalizer: Reader, torso: str | None) -> Reader:
    """Return what prepares an input for the built-in `torso`. For any other, an array is only normalised."""
    if spec.kind == "text":
        return TextBag()
    if spec.kind == "sequence":
        return PooledItems(spec, normalizer)
    if spec.grid and torso in GRID_TORSOS:
        return Cells(spec, spec.grid, normalizer)
    if spec.codes and not spec.grid and torso == "mlp":
        return AmountsAndCodes(spec, normalizer)
    return normalizer


class CodeEmbedding(nn.Module):
    """Embeds each of several columns of codes, and adds the results. A code out of bounds counts as the nearest one."""

    first: Tensor
    last: Tensor
    shift: Tensor  # From a code to its row of the table.

    def __init__(self, columns: Sequence[Codes], features: int, deviation: float = 1.0) -> None:
        super().__init__()
        *starts, rows = itertools.accumulate((codes.size for codes in columns), initial=0)
        self.table = nn.Embedding(rows, features)
        with torch.no_grad():
            self.table.weight.mul_(deviation / math.sqrt(len(columns)))
            for start, codes in zip(starts, columns, strict=True):
                if codes == _BYTES:
                    self.table.weight[start + _LIKELY_CODES : start + codes.size] = 0
        first = torch.tensor([codes.first for codes in columns])
        self.register_buffer("first", first, persistent=False)
        self.register_buffer("last", first + torch.tensor([codes.size - 1 for codes in columns]), persistent=False)
        self.register_buffer("shift", torch.tensor(starts) - first, persistent=False)

    def forward(self, codes: Tensor) -> Tensor:  # [..., columns] to [..., features]
        rows = codes.long().maximum(self.first).minimum(self.last) + self.shift
        embedded: Tensor = self.table(rows)
        return embedded.sum(-2)


class AmountsAndCodes(Reader):
    """A vector of small integers, both normalised and one-hot, because its space does not say which they are."""

    values: Tensor

    def __init__(self, spec: Input, normalizer: Reader) -> None:
        super().__init__()
        (codes,) = spec.codes
        self._normalize = normalizer.forward  # The agent owns the normaliser, so it is no submodule here.
        self.shape = (spec.shape[0] * (1 + codes.size),)
        self.method = "normalised and one-hot"
        self.register_buffer("values", torch.arange(codes.size).float() + codes.first, persistent=False)

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        one_hot = x.unsqueeze(-1) == self.values
        return torch.cat([self._normalize(x, dtype), one_hot.flatten(1).to(dtype)], 1)


class Cells(Reader):
    """A grid as an image, [N, C, H, W]. A cell's channels are its normalised amounts, and its codes' embedding."""

    def __init__(self, spec: Input, grid: Grid, normalizer: Reader) -> None:
        super().__init__()
        self._grid = grid
        self._normalize = None if spec.classes else normalizer.forward
        codes = (Codes(0, max(spec.classes)),) if spec.classes else spec.codes
        self.embedding = CodeEmbedding(codes * grid.channels, _CELL_FEATURES) if codes else None
        channels = (0 if spec.classes else grid.channels) + (_CELL_FEATURES if codes else 0)
        self.shape = (channels, grid.height, grid.width)
        self.method = "embedded and convolved" if codes else "normalised and convolved"

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        parts = []
        if self._normalize is not None:
            parts.append(self._by_cell(self._normalize(x, dtype)))
        if self.embedding is not None:
            parts.append(self.embedding(self._by_cell(x)).to(dtype))
        return torch.cat(parts, -1).permute(0, 3, 1, 2)

    def _by_cell(self, x: Tensor) -> Tensor:  # [N, entries] to [N, H, W, C]
        return x.reshape(-1, *self._grid).permute(0, 2, 3, 1, 4).flatten(3)


class TextBag(Reader):
    """Counts a text's hashed pieces, so that the torso's first layer adds up an embedding of each.

    The pieces are each run of three bytes, which tells words apart wherever they stand, and each byte together with its
    place, which tells their order. So no vocabulary is needed, and a text need not have spaces.
    """

    _BUCKETS = 1021  # A prime.
    _NORM = 16.0  # The bag's length, at which an orthogonal layer's outputs have a deviation of nearly 1.

    def __init__(self) -> None:
        super().__init__()
        self.shape = (self._BUCKETS,)
        self.method = "embedded and pooled"

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, length]
        text = _without_padding(x, x).long()
        earlier = functional.pad(text, (2, 0))
        runs = text + 263 * earlier[:, 1:-1] + 70_001 * earlier[:, :-2]
        placed = text + 331 * torch.arange(1, text.shape[1] + 1, device=x.device)
        buckets = torch.cat([runs, placed], 1) % self._BUCKETS
        is_text = (text != 0).float().repeat(1, 2)
        counts = is_text.new_zeros(text.shape[0], self._BUCKETS).scatter_add(1, buckets, is_text)
        return (self._NORM * functional.normalize(counts)).to(dtype)


class PooledItems(Reader):
    """Gives each item of a sequence features, and returns their mean, their maximum and the number of items."""

    coded_columns: Tensor

    def __init__(self, spec: Input, normalizer: Reader) -> None:
        super().__init__()
        self._normalize = normalizer.forward
        self.shape = (2 * _ITEM_FEATURES + 1,)
        self.method = "embedded and pooled"
        coded = {column: codes for column, codes in enumerate(spec.codes) if codes.size}
        self.register_buffer("coded_columns", torch.tensor(list(coded), dtype=torch.int64), persistent=False)
        self.codes = CodeEmbedding(list(coded.values()), _ITEM_FEATURES) if coded else None
        self.places = CodeEmbedding([Codes(0, _PLACES)] * 2, _ITEM_FEATURES, deviation=0.5)
        self.amounts = nn.Linear(len(spec.codes), _ITEM_FEATURES)
        self.hidden = orthogonal(nn.Linear(_ITEM_FEATURES, _ITEM_FEATURES))

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, rows, 1 + numbers]
        x = _without_padding(x, x[..., 0])
        is_item = x[..., :1]
        items = x[..., 1:]
        count = is_item.sum(1)
        from_start = is_item.cumsum(1) - 1
        from_end = count.unsqueeze(1) - 1 - from_start

        features = self.amounts(self._normalize(items, dtype)) + self.places(torch.cat([from_start, from_end], -1))
        if self.codes is not None:
            features = features + self.codes(items.index_select(-1, self.coded_columns))
        features = self.hidden(features.relu()).relu() * is_item
        mean = features.sum(1) / count.clamp(min=1)
        return torch.cat([mean, features.amax(1), count.clamp(min=0).log1p()], 1).to(dtype)


def _without_padding(x: Tensor, marks: Tensor) -> Tensor:
    """Drop the places at the end where all `marks` [N, length] are 0. Only a CPU's shapes may depend on the data."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return x
    used = marks.ne(0).any(0).nonzero()
    return x[:, : int(used[-1]) + 1 if len(used) else 1]
