"""Large copies through `Tensor.copy_` and a synchronise, beside PyTorch's CPU `copy_` with as many threads.

The target is twice PyTorch's speed wherever it takes more than three times as long as a memcpy (its own
contiguous copy of as many bytes), and 0.9 times its speed elsewhere. Name sizes in MiB to run only those.
Run it on an idle machine: PyTorch stalls for milliseconds whenever one of its threads has no core.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from harness import Row, best_seconds, show

import npusim
from npusim._kernels.tuned.compiler import thread_count

MEBIBYTES = (1, 4, 16, 64, 256)
BURSTS = 3
DIRECTIONS = {"H2H": ("cpu", "cpu"), "H2D": ("cpu", "npu"), "D2H": ("npu", "cpu"), "D2D": ("npu", "npu")}


class Case(NamedTuple):
    """A contiguous source of this shape, permuted, copied into a contiguous destination."""

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    of: str = "float32"
    to: str = "float32"


def cases(nbytes: int) -> Iterator[Case]:
    floats = nbytes // 4
    side = math.isqrt(floats)
    yield Case("plain", (floats,), (0,))
    yield Case("plain, odd", (floats + 37,), (0,))
    yield Case("to float16", (floats,), (0,), to="float16")
    yield Case("to bfloat16", (floats,), (0,), to="bfloat16")
    yield Case("to e4m3fn", (floats,), (0,), to="float8_e4m3fn")
    yield Case("from e4m3fn", (floats,), (0,), of="float8_e4m3fn")
    yield Case("transpose", (side, side), (1, 0))
    yield Case("transpose, odd", (side - 23, side + 15), (1, 0))
    yield Case("transpose bytes, odd", (2 * side + 1, 2 * side - 7), (1, 0), "uint8", "uint8")
    yield Case("transpose to bfloat16", (side, side), (1, 0), to="bfloat16")
    yield Case("to channels-last", (floats >> 18, 64, 64, 64), (0, 2, 3, 1))
    yield Case("to channels-last, odd", (floats >> 17, 37, 59, 61), (0, 2, 3, 1))
    yield Case("RGB to channels-last", (floats >> 17, 3, 223, 199), (0, 2, 3, 1))
    yield Case("RGB bytes to planar floats", (floats >> 17, 223, 199, 3), (0, 3, 1, 2), of="uint8")
    yield Case("swap heads and tokens", (floats >> 17, 128, 16, 64), (0, 2, 1, 3))


def burst_seconds(work: Callable[[], object]) -> float:
    """The best of several calls in a row, once the idle threads of the last burst have stopped spinning."""
    time.sleep(0.02)
    (first,) = best_seconds(work, rounds=3)
    return min(first, *best_seconds(work, rounds=min(300, int(0.01 / first))))


def prepare(library, case: Case, src_device: str = "cpu", dst_device: str = "cpu") -> Callable[[], object]:
    src = library.ones(case.shape, dtype=getattr(library, case.of), device=src_device).permute(case.order)
    dst = library.ones(src.shape, dtype=getattr(library, case.to), device=dst_device)
    if library is torch:
        return lambda: dst.copy_(src)
    return lambda: (dst.copy_(src), npusim.synchronize())


def measure(mebibytes: Sequence[int] = MEBIBYTES) -> Iterator[Row]:
    torch.set_num_threads(thread_count())
    for size in mebibytes:
        plain = prepare(torch, next(cases(size << 20)))
        memcpy = math.inf
        for case in cases(size << 20):
            with npusim.Simulation():
                works = [plain, prepare(torch, case)]
                works += [prepare(npusim, case, *devices) for devices in DIRECTIONS.values()]
                bursts = [[burst_seconds(work) * 1e3 for work in works] for _ in range(BURSTS)]
            best_plain, theirs, *ours = map(min, zip(*bursts, strict=True))
            memcpy = min(memcpy, best_plain)
            limit = 0.5 if theirs > 3 * memcpy else 1 / 0.9
            for direction, cost in zip(DIRECTIONS, ours, strict=True):
                yield Row(f"{size} MiB {direction} {case.name}", cost, "PyTorch", theirs, "ms", limit)


if __name__ == "__main__":
    show(measure([int(size) for size in sys.argv[1:]] or MEBIBYTES))
