"""The current device and streams.

They belong to the thread, as in PyTorch, so asyncio tasks share them. A trio task has its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace

import sniffio

from npurt.core.devices import Devices
from npurt.core.instruments import Instruments
from npurt.core.streams import Stream


@dataclass(slots=True)
class Selection:
    """A current device, and the current stream of each device that has had one set. Never changed once made."""

    device: int
    streams: Mapping[int, Stream]


@dataclass(slots=True)
class _Scope:
    """What one context last selected. That is a thread's, a trio task's or an asyncio task's. Never changed.

    `selection` counts only in a trio task, whose `Selector` is then `trio_selector`. `block` is the context's
    innermost `with` block, since asyncio tasks leave their blocks in any order.
    """

    trio_selector: Selector | None
    selection: Selection
    block: _Block | None


@dataclass(slots=True)
class _Block:
    """A `with` block of a stream, and what was in force before it."""

    selector: Selector
    stream: Stream
    outer_selection: Selection
    outer_scope: _Scope


_DEFAULTS = Selection(0, {})
_scope: ContextVar[_Scope] = ContextVar("npurt.scope", default=_Scope(None, _DEFAULTS, None))  # noqa: B039
_async_library = sniffio.thread_local


class Selector:
    """One thread's current device and streams, in one simulation."""

    def __init__(self, devices: Devices, instruments: Instruments) -> None:
        self._devices = devices
        self._instruments = instruments
        self._of_thread = _DEFAULTS
        # The scope inside each stream's last `with` block, which a loop will want again.
        self._last_scopes: dict[Stream, _Scope] = {}

    def selection(self) -> Selection:
        scope = _scope.get()
        return scope.selection if scope.trio_selector is self else self._of_thread

    def select(self, selection: Selection) -> None:
        """Put back a selection that was in force earlier, or set a new one."""
        if _async_library.name == "trio":
            _scope.set(_Scope(self, selection, _scope.get().block))
        else:
            self._of_thread = selection

    def current_device(self) -> int:
        return self.selection().device

    def current_stream(self, device: int | None = None) -> Stream:
        """That of a device, or else of the current device."""
        scope = _scope.get()
        selected = scope.selection if scope.trio_selector is self else self._of_thread
        if device is None:
            device = selected.device
        return selected.streams.get(device) or self._devices[device].default_stream

    def set_device(self, index: int) -> None:
        self._devices.check(index)
        self.select(replace(self.selection(), device=index))

    def set_stream(self, stream: Stream) -> None:
        """Make a stream and its device current."""
        old = self.selection()
        self.select(_with_stream(old, stream))
        for instrument in self._instruments.active:
            instrument.stream_changed(_stream_beside(stream, old), stream)

    def enter_stream(self, stream: Stream) -> None:
        """As `set_stream`, until the matching `leave_stream`."""
        outer = _scope.get()
        old = outer.selection if outer.trio_selector is self else self._of_thread
        trio_selector = self if _async_library.name == "trio" else None
        inner = self._last_scopes.get(stream)
        if (
            inner is None
            or inner.block is None
            or inner.block.outer_scope is not outer
            or inner.block.outer_selection is not old
            or inner.trio_selector is not trio_selector
        ):
            inner = _Scope(trio_selector, _with_stream(old, stream), _Block(self, stream, old, outer))
            self._last_scopes[stream] = inner
        _scope.set(inner)
        if trio_selector is None:
            self._of_thread = inner.selection
        for instrument in self._instruments.active:
            instrument.stream_changed(_stream_beside(stream, old), stream)


def leave_stream() -> None:
    """Go back to the streams and the device from before this context's innermost `enter_stream`."""
    scope = _scope.get()
    block = scope.block
    if block is None:
        return
    selector = block.selector
    is_trio_task = scope.trio_selector is selector
    inner = scope.selection if is_trio_task else selector._of_thread
    outer = block.outer_selection
    _scope.set(block.outer_scope)
    if len(inner.streams) > 1:
        # As in PyTorch, the block restores two devices' streams. One that was set on a third device stays set.
        restored = block.stream.device.index, outer.device
        kept = {device: stream for device, stream in inner.streams.items() if device not in restored}
        outer = Selection(outer.device, {**outer.streams, **kept})
        selector.select(outer)
    elif not is_trio_task:
        selector._of_thread = outer
    for instrument in selector._instruments.active:
        instrument.stream_changed(_stream_beside(block.stream, inner), _stream_beside(block.stream, outer))


def _with_stream(selected: Selection, stream: Stream) -> Selection:
    device = stream.device.index
    return Selection(device, {**selected.streams, device: stream})


def _stream_beside(stream: Stream, selected: Selection) -> Stream:
    """The current stream of `stream`'s device under a selection."""
    return selected.streams.get(stream.device.index, stream.device.default_stream)
