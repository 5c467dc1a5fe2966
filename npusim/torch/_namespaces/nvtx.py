"""`torch.cuda.nvtx`: named ranges of the host's time, which appear in the trace."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from npurt import Runtime, current_runtime


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.ids: list[int] = []


class _Range(NamedTuple):
    runtime: Runtime
    name: str
    start: int


_nesting = _Nesting()
_ids = itertools.count(1)
_open: dict[int, _Range] = {}


def range_start(msg: str) -> int:
    if not isinstance(msg, str):
        raise TypeError(f"the name of a range must be a string, not {type(msg).__name__}")
    runtime, range_id = current_runtime(), next(_ids)
    _open[range_id] = _Range(runtime, msg, runtime.host.now)
    return range_id


def range_end(range_id: int) -> None:
    if started := _open.pop(range_id, None):
        started.runtime.host_work.annotate(started.name, started.start)


def range_push(msg: str) -> int:
    """Start a nested range, and return its depth, counted from 0."""
    _nesting.ids.append(range_start(msg))
    return len(_nesting.ids) - 1


def range_pop() -> int:
    """End the innermost range and return its depth, or a negative number if there is none."""
    if not _nesting.ids:
        return -1
    range_end(_nesting.ids.pop())
    return len(_nesting.ids)


def mark(msg: str) -> None:
    range_end(range_start(msg))


@contextmanager
def range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    range_push(msg.format(*args, **kwargs))
    try:
        yield
    finally:
        range_pop()
