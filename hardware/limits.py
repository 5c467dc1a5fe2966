"""The card's capacity, the workspaces that libraries keep, how much work a stream holds, and its speed by dtype."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F

_MOST_LAUNCHES = 20_000


def measure() -> dict[str, object]:
    """It must be the first to use the device in its process."""
    free, total = torch.cuda.mem_get_info()
    capacity = {
        "total_memory": torch.cuda.get_device_properties(0).total_memory,
        "mem_get_info total": total,
        "mem_get_info free, at the start": free,
    }
    results = capacity | _workspaces() | _scratch() | _stream_depths() | _product_rates()
    torch.cuda.empty_cache()
    outside = total - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
    return results | {"bytes used outside the allocator, at the end": outside}


def _workspaces() -> dict[str, int]:
    """Bytes that stay allocated after a call whose result is dropped. Each first call has a new stream."""
    m = torch.ones(64, 64, device="cuda")
    half, image = m.bfloat16(), m[None, None]
    torch.cuda.synchronize()

    def on_another_thread() -> None:
        stream = torch.cuda.current_stream()
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(stream,)) as thread:
            thread.submit(torch.mm, m, m).result()

    calls: dict[str, Callable[[], object]] = {
        "mm": lambda: m @ m,
        "mm in bfloat16": lambda: half @ half,
        "bmm": lambda: m[None] @ m[None],
        "mv": lambda: m @ m[0],
        "dot": lambda: m[0] @ m[0],
        "addmm with a matrix": lambda: torch.addmm(m, m, m),
        "linear with a bias": lambda: F.linear(m, m, m[0]),
        "linear with a bias in bfloat16": lambda: F.linear(half, half, half[0]),
        "conv2d": lambda: F.conv2d(image, image[..., :3, :3]),
        "linalg.inv": lambda: torch.linalg.inv_ex(m),
        "mm and its backward": lambda: (m.clone().requires_grad_() @ m).sum().backward(),
        "mm on another thread": on_another_thread,
    }
    results = {}
    for name, call in calls.items():
        with torch.cuda.stream(torch.cuda.Stream()):
            results[f"bytes kept by a stream's first {name}"] = _kept_by(call)
            results[f"bytes kept by a plain mm after {name}"] = _kept_by(calls["mm"])
    return results


def _kept_by(call: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated() - before


def _scratch() -> dict[str, int]:
    """The most bytes that a call holds at once, beyond its operands and its results."""
    results = {}
    for rows, length in ((1, 4096), (1, 4097), (1, 2**16), (1, 2**22), (64, 4096), (64, 2**16), (1024, 8192)):
        for dtype in (torch.float16, torch.float32, torch.int64):
            values = torch.zeros(rows, length, dtype=dtype, device="cuda")
            for name, call in (("sort", values.sort), ("cumsum", partial(values.cumsum, 1))):
                torch.cuda.reset_peak_memory_stats()
                kept = call()
                stats = torch.cuda.memory_stats()
                scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
                results[f"scratch bytes of {name}, {rows} x {length} {dtype}"] = scratch
                del kept
    return results


def _stream_depths() -> dict[str, int]:
    device, host = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    return {
        "kernels queued before a launch blocks": _depth(device.neg_),
        "uploads queued before a launch blocks": _depth(lambda: device.copy_(host, non_blocking=True)),
    }


def _depth(launch: Callable[[], object]) -> int:
    launch()
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # About a second, which is longer than all the launches take.
    slept = torch.cuda.current_stream().record_event()
    for queued in range(_MOST_LAUNCHES):
        launch()
        if slept.query():
            return queued
    return _MOST_LAUNCHES


def _product_rates() -> dict[str, int]:
    rates = {name: _teraflops(getattr(torch, name)) for name in ("float16", "bfloat16", "float32", "float64")}
    torch.set_float32_matmul_precision("high")
    rates["TF32"] = _teraflops(torch.float32)
    torch.set_float32_matmul_precision("highest")
    return {f"TFLOP/s of a product in {name}": rate for name, rate in rates.items()}


def _teraflops(dtype: torch.dtype) -> int:
    side, products = 8192, 10
    matrix = torch.randn(side, side, dtype=dtype, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.mm(matrix, matrix)
    start.record()
    for _ in range(products):
        torch.mm(matrix, matrix)
    end.record()
    end.synchronize()
    return round(float(products * 2 * side**3 / start.elapsed_time(end) / 1e9))
