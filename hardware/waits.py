"""Finds what a call makes the host wait for. The same code runs on a GPU and under npusim.

A trial keeps one stream busy, makes the call, and asks whether that stream has finished.
"""

import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from hardware.calls import CALLS, Call
from hardware.operands import namespace_for
from hardware.records import describe

_CYCLES_PER_SECOND = 2e9
_SHORTEST_SLEEP_SECONDS = 0.015
_REPEATS = 3
# By whether the call waited for the current stream, the default stream, and a third.
_ANSWERS = {
    (False, False, False): "nothing",
    (True, False, False): "current stream",
    (False, True, False): "default stream",
    (True, True, False): "current and default streams",
    (True, True, True): "device",
}


class Trials:
    """Trials of one call. The current stream is not the default one, so that the two can be told apart."""

    def __init__(self, call: Call, current: torch.cuda.Stream, third: torch.cuda.Stream) -> None:
        self._call = call
        self._streams = current, torch.cuda.default_stream(), third
        torch.cuda.set_stream(current)
        torch.cuda.empty_cache()
        self._namespace = namespace_for(call.setup, call.source)

    def seconds(self) -> float:
        """How long the call takes on an idle device."""
        self._set_up()
        start = time.perf_counter()
        exec(self._call.source, self._namespace)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def waits_for(self, sleep_seconds: float) -> str:
        current, default, third = (self._outlasts(stream, sleep_seconds) for stream in self._streams)
        return _ANSWERS.get((current, default, third), f"unclear: {current=}, {default=}, {third=}")

    def warns(self) -> bool:
        """Whether PyTorch's sync debug mode objects to the call."""
        self._set_up()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            exec(self._call.source, self._namespace)
            torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in seen)

    def _set_up(self) -> None:
        exec(self._call.setup, self._namespace)
        torch.cuda.synchronize()

    def _outlasts(self, stream: torch.cuda.Stream, sleep_seconds: float) -> bool:
        self._set_up()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(sleep_seconds * _CYCLES_PER_SECOND))
        slept = stream.record_event()
        exec(self._call.source, self._namespace)
        waited: bool = slept.query()
        torch.cuda.synchronize()
        return waited


def measure() -> dict[str, object]:
    """Each setting of the allocator needs a process of its own."""
    results: dict[str, object] = {}
    for allocator in sorted({call.allocator for call in CALLS}):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results |= process.submit(_measure_under, allocator).result()
    return results


def _measure_under(allocator: str) -> dict[str, object]:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    return {call.name: _measure(Trials(call, *streams)) for call in CALLS if call.allocator == allocator}


def _measure(trials: Trials) -> dict[str, object]:
    try:
        # The first calls load kernels and fill the allocators' caches, which may wait for anything.
        seconds = min(trials.seconds() for _ in range(3))
    except Exception as error:
        return {"error": describe(error)}
    # Far longer than the call, so that a slow call does not pass for one that waits.
    sleep_seconds = max(_SHORTEST_SLEEP_SECONDS, 5 * seconds)
    answers = {trials.waits_for(sleep_seconds) for _ in range(_REPEATS)}
    if len(answers) > 1:  # The host may have been interrupted for as long as the sleep.
        answers = {trials.waits_for(10 * sleep_seconds) for _ in range(_REPEATS)}
    return {"waits_for": " or ".join(sorted(answers)), "warns": trials.warns()}
