"""The copies behind `nn.DataParallel` and `torch.cuda.comm`, which only CUDA builds have in C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from npusim import _patches
from npusim._simulation.streams import StreamContext
from npusim.torch._backend import storage
from npusim.torch._namespaces import refusals


def install() -> None:
    _patches.replace("torch._C._broadcast", _broadcast)
    _patches.replace("torch._C._broadcast_coalesced", _broadcast_coalesced)
    _patches.replace("torch._C._scatter", _scatter)
    _patches.replace("torch._C._gather", _gather)
    for name in ("broadcast", "scatter", "gather"):
        _patches.replace(f"torch._C._{name}_out", refusals.refusal(f"comm.{name} with out="))


def _broadcast(tensor: torch.Tensor, indices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.to(storage.device(index), non_blocking=True) for index in indices]


def _broadcast_coalesced(
    tensors: Sequence[torch.Tensor], indices: Sequence[int], buffer_size: int
) -> list[list[torch.Tensor]]:
    return [[tensor.to(storage.device(index), non_blocking=True) for tensor in tensors] for index in indices]


def _scatter(
    tensor: torch.Tensor, indices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[torch.Tensor]:
    chunks = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    placed = []
    for chunk, index, stream in zip(chunks, indices, streams or [None] * len(indices), strict=False):
        with StreamContext(stream):
            placed.append(chunk.to(storage.device(index), non_blocking=True))
    return placed


def _gather(tensors: Sequence[torch.Tensor], dim: int, index: int) -> torch.Tensor:
    if index < 0:
        return torch.cat([tensor.cpu() for tensor in tensors], dim)
    return torch.cat([tensor.to(storage.device(index), non_blocking=True) for tensor in tensors], dim)
