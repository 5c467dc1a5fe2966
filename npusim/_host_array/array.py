"""`HostArray`, and how each of numpy's protocols becomes a report to the checker."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from npurt import Runtime, Span, current_runtime, regions
from npusim._host_array import uses
from npusim._host_array.uses import Array

if TYPE_CHECKING:
    from npurt import Allocation

Selection = Callable[[Array], Any]
"""Picks some of an array's elements by position, whatever their values."""


class _Block:
    """Exposed pinned memory. As the base of every view, escaped ones too, it keeps `owner` alive."""

    def __init__(self, array: Array, runtime: Runtime, allocation: Allocation, owner: object) -> None:
        self.runtime = runtime
        self.allocation = allocation
        self.start = _address(allocation.bytes())
        self.owned = array, owner
        self.__array_interface__ = array.view(np.dtype((np.void, array.itemsize))).__array_interface__

    def holds(self, array: Array) -> bool:
        return not array.size or 0 <= _address(array) - self.start < self.allocation.nbytes

    def allocations(self) -> Iterator[tuple[Runtime, Allocation]]:
        """The block as its own simulation knows it, and as the current one does if that is another."""
        yield self.runtime, self.allocation
        runtime = current_runtime()
        if runtime is not self.runtime and (found := runtime.memory.find_pinned(self.start)) is not None:
            yield runtime, found.allocation

    def may_race(self, write: bool) -> bool:
        return any(
            runtime.host_work.may_race(allocation, write) for runtime, allocation in self.allocations()
        )

    def touch(self, array: Array, write: bool, name: str, select: Selection | None = None) -> None:
        """Report an access to a plain view of this block, or to the elements that `select` picks from it."""
        if not array.size or not self.may_race(write) or not self.holds(array):
            return
        for runtime, allocation in self.allocations():
            address = allocation.address + _address(array) - self.start
            if select is None:
                region = regions.strided(address, array.itemsize, array.shape, array.strides)
            else:
                region = regions.selected(address, array.itemsize, array.shape, array.strides, select)
            runtime.host_work.access(Span(allocation, region), write, name)


def watch(array: Array, runtime: Runtime, allocation: Allocation, owner: object = None) -> HostArray:
    """Wrap a plain view of a pinned allocation. `owner` lives for as long as any view of the result does."""
    block = _Block(array, runtime, allocation, owner)
    for each_runtime, each_allocation in block.allocations():
        each_runtime.host_work.expose(each_allocation, block)
    return _watched(np.asarray(block).view(array.dtype), block)


def _watched(array: Array, block: _Block) -> HostArray:
    result = array.view(HostArray)
    result._block = block
    return result


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _plain(value: Any) -> Any:
    """Strip the watch from an array, or from those in a list or tuple."""
    if isinstance(value, HostArray):
        return np.ndarray.view(value, np.ndarray)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _touch(value: Any, write: bool, name: str, select: Selection | None = None) -> Any:
    """Report an access to each watched array in `value`, and return `value` without the watches."""
    if isinstance(value, HostArray):
        array = np.ndarray.view(value, np.ndarray)
        if value._block is not None:
            value._block.touch(array, write, name, select)
        return array
    if isinstance(value, _Flat):
        return _touch(value.base, write, name).flat
    if type(value) in (list, tuple):
        return type(value)([_touch(item, write, name, select) for item in value])
    return value


def _read(value: Any, name: str) -> Any:
    return _touch(value, False, name)


def _masked(where: Any, shape: tuple[int, ...]) -> Selection | None:
    """Select the elements that an operation of this shape visits under `where=`."""
    if where is True:
        return None
    return lambda array: np.broadcast_to(array, shape)[np.broadcast_to(np.asarray(where, bool), shape)]


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Name a function's positional parameters. numpy before 2.4 gives no signatures for its C functions."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def _compute(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that writes `out`, if it has one, and reads all its other arguments."""
    named = dict(zip(_parameters(function), args, strict=False)) | kwargs
    outs = [named["out"]] if "out" in named else []
    if named.get("overwrite_input") or (name == "nan_to_num" and not named.get("copy", True)):
        outs.append(args[0])

    def touch(value: Any) -> Any:
        masked = name in uses.MASKED_REDUCTIONS and bool(args) and value is args[0]
        select = _masked(_plain(named.get("where", True)), np.shape(value)) if masked else None
        return _touch(value, any(value is out for out in outs), name, select)

    result = function(*map(touch, args), **{key: touch(value) for key, value in kwargs.items()})
    return result if named.get("out") is None else named["out"]


def _view_or_copy(
    function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a function that reads its arguments only if it cannot return views of them."""
    blocks = [arg._block for arg in (*args, *kwargs.values()) if isinstance(arg, HostArray) and arg._block]

    def rewatch(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return next((_watched(value, block) for block in blocks if block.holds(value)), value)
        return type(value)(map(rewatch, value)) if type(value) in (list, tuple) else value

    # Guards ignore what is done under the runtime's lock. If this makes a copy, that is reported below.
    with current_runtime().lock:
        result = rewatch(function(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()}))
    if isinstance(result, HostArray):
        return result
    if type(result) in (list, tuple) and any(isinstance(part, HostArray) for part in result):
        return result
    # Copy again, since the report lets due tasks run.
    return _compute(function, name, args, kwargs)


def _select(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that reads only those elements of its first argument that it returns."""
    if not args or not isinstance(args[0], HostArray):
        return _compute(function, name, args, kwargs)
    rest = [None if key == "out" else arg for key, arg in zip(_parameters(function), args, strict=False)][1:]
    options = {key: _read(value, name) for key, value in kwargs.items() if key != "out"}
    source = _touch(args[0], False, name, lambda array: function(array, *_read(rest, name), **options))
    return _compute(function, name, (source, *args[1:]), kwargs)


def _scatter(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that writes some elements of its first argument."""
    if not args:
        first, *_ = (key for key in kwargs if key in ("a", "arr", "dst"))
        args, kwargs = (kwargs[first],), {key: value for key, value in kwargs.items() if key != first}
    rest, options = _read(args[1:], name), {key: _read(value, name) for key, value in kwargs.items()}
    target = _plain(args[0])
    select = None
    if isinstance(args[0], HostArray) and (name != "copyto" or len(args) > 3 or "where" in kwargs):
        # A written element takes one value whatever it held; any other keeps what it held.
        zeros, ones = np.zeros(target.shape, target.dtype), np.ones(target.shape, target.dtype)
        function(zeros, *rest, **options)
        function(ones, *rest, **options)
        select = _masked((zeros != 0) | (ones != 1), target.shape)
    return function(_touch(args[0], True, name, select), *rest, **options)


def _assignable(get: Callable[[Any], Any]) -> Any:
    """An attribute that is a view of its array, and that is written through when it is assigned to."""
    return property(get, lambda array, value: get(array).__setitem__(..., value))


class HostArray(np.ndarray[Any, Any]):
    """A view of pinned memory whose reads and writes are checked against the device's tasks. See `watch`."""

    _block: _Block | None = None

    def __array_finalize__(self, parent: Any) -> None:
        # With no base, the array has new memory of its own.
        if self.base is not None:
            self._block = getattr(parent, "_block", None)

    def __dlpack__(self, **options: Any) -> Any:
        return (_read(self, "DLPack export") if options.get("copy") else _plain(self)).__dlpack__(**options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array

    def __getitem__(self, key: Any) -> Any:
        if uses.is_basic(key):
            if uses.picks_one_element(key, self.ndim) and self._block and self._block.may_race(False):
                return _read(super().__getitem__(uses.as_view(key)), "indexing")[()]
            return super().__getitem__(key)
        key = _read(key, "indexing")
        return _touch(self, False, "indexing", lambda array: array[key])[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _read((key, value), "assignment")
        if uses.is_basic(key):
            _touch(super().__getitem__(uses.as_view(key)), True, "assignment")
        else:
            _touch(self, True, "assignment", lambda array: array[key])
        _plain(self)[key] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method == "at":
            key, *operands = _read(inputs[1:], name)
            return ufunc.at(_touch(inputs[0], True, name, lambda array: array[key]), key, *operands)
        outs = kwargs.pop("out", ())
        kwargs = {key: _read(value, name) for key, value in kwargs.items()}
        where = kwargs.get("where", True)
        select = None
        if where is not True:
            operands = (*inputs, *outs, where) if method == "__call__" else inputs
            select = _masked(where, np.broadcast_shapes(*map(np.shape, operands)))
        if outs:
            kwargs["out"] = _touch(outs, True, name, select if method == "__call__" else None)
        # The write of an operand that is updated in place covers its read.
        operands = tuple(_plain(each) if outs and each is outs[0] else each for each in inputs)
        results = getattr(ufunc, method)(*_touch(operands, False, name, select), **kwargs)
        if len(outs) > 1:
            return tuple(result if out is None else out for result, out in zip(results, outs, strict=True))
        return outs[0] if outs else results

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in uses.IGNORE_VALUES:
            return function(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        if name == "full_like":
            return _compute(function, name, (*_plain(args[:1]), *args[1:]), kwargs)
        if name in uses.VIEW_IF_POSSIBLE:
            return _view_or_copy(function, name, args, kwargs)
        if name in uses.SELECT:
            return _select(function, name, args, kwargs)
        if name in uses.SCATTER:
            return _scatter(function, name, args, kwargs)
        return _compute(function, name, args, kwargs)

    flat = _assignable(lambda array: _Flat(array))
    real = _assignable(np.ndarray.real.__get__)
    imag = _assignable(np.ndarray.imag.__get__)

    def item(self, *index: Any) -> Any:
        return _touch(self, False, "item", lambda array: array.item(*index)).item(*index)

    def take(self, *args: Any, **kwargs: Any) -> Any:
        return np.take(self, *args, **kwargs)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        np.put(self, indices, values, mode)

    def byteswap(self, inplace: bool = False) -> Any:
        result = _touch(self, inplace, "byteswap").byteswap(inplace)
        return self if inplace else result

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __repr__(self) -> str:
        return repr(self._printed())

    def __str__(self) -> str:
        return str(self._printed())

    def _printed(self) -> Any:
        """Read what printing shows: of a large array, only the edges."""
        options = np.get_printoptions()
        if self.size <= options["threshold"]:
            return _read(self, "printing")
        edge = options["edgeitems"]
        shown = [
            np.r_[:edge, size - edge : size] if size > 2 * edge else np.arange(size) for size in self.shape
        ]
        return _touch(self, False, "printing", lambda array: array[np.ix_(*shown)])


class _Flat:
    """`ndarray.flat` for a watched array; numpy's own class cannot be extended."""

    def __init__(self, base: HostArray) -> None:
        self.base = base
        self.index = 0

    def __len__(self) -> int:
        return self.base.size

    def __getitem__(self, key: Any) -> Any:
        key = _read(key, "flat")
        return _touch(self.base, False, "flat", lambda array: array.flat[key]).flat[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _read((key, value), "flat")
        _touch(self.base, True, "flat", lambda array: array.flat[key]).flat[key] = value

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        value = self.base[self.coords]
        self.index += 1
        return value

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def copy(self) -> Array:
        return self.base.flatten()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy(), dtype)

    def __eq__(self, other: object) -> Any:
        return self.copy() == other

    def __ne__(self, other: object) -> Any:
        return self.copy() != other


def _modify(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method that overwrites its array."""
    return _compute(function, name, (_touch(args[0], True, name), *args[1:]), kwargs)


def _override(names: frozenset[str], call: Callable[..., Any]) -> None:
    def checked(method: Callable[..., Any], label: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(method, label, args, kwargs)

    for name in names:
        setattr(HostArray, name, checked(getattr(np.ndarray, name), name.strip("_")))


_override(uses.READING_METHODS, _compute)
_override(uses.WRITING_METHODS, _modify)
_override(uses.VIEWING_METHODS, _view_or_copy)
