"""The file that holds a checkpoint: safetensors, with a format number and a checksum in its metadata.

Every format shares this much, so that any release can tell a newer format from a damaged file.
"""

import hashlib
import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

Metadata = dict[str, str]


class Damaged(Exception):
    """A file that is not a whole checkpoint."""


def pack(metadata: Metadata, tensors: dict[str, Tensor]) -> bytes:
    """Return the bytes of a file. The tensors must be contiguous, on the CPU, and share no memory."""
    return safetensors.torch.save(tensors, metadata | {"checksum": _checksum(metadata, tensors)})


def unpack(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    """Read a file and verify its checksum. Raises Damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            # The tensors are copied, because they would otherwise stay mapped to a file that is deleted later.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        # The checksum covers the format number, so that one flipped bit cannot pass for a newer format.
        is_whole = metadata.pop("checksum") == _checksum(metadata, tensors)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None
    if not is_whole:
        raise Damaged("its checksum does not match")
    return metadata, tensors


def peek(path: Path) -> Metadata:
    """Read a file's metadata alone, without verifying it. The result is empty if the file cannot be read."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def _checksum(metadata: Metadata, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
