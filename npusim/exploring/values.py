"""Return values, made independent of their simulation and comparable between runs and processes."""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import xxhash

from npurt import NoDataError
from npusim._tensors.storage import View

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_DEPTH = 16


def detach(value: Any, depth: int = _DEPTH) -> Any:
    """Replace the tensors in lists, tuples and dicts by numpy arrays. Their streams must have been waited for."""
    if type(value) in _ATOMS or not depth:
        return value
    if isinstance(value, list | tuple):
        return _detach_sequence(value, depth)
    if isinstance(value, dict):
        return {key: detach(item, depth - 1) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return np.array(value)
    return _to_array(value) if _is_tensor(value) else value


def _detach_sequence(value: Any, depth: int) -> Any:
    if type(value) is list and _ATOMS.issuperset(map(type, value)):
        return value[:]
    items = [detach(item, depth - 1) for item in value]
    if type(value) in (list, tuple):
        return type(value)(items)
    if hasattr(value, "_make"):  # A named tuple.
        return value._make(items)
    return value  # Nothing says how to make another of its class.


def digest(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(_canonical(parts, _DEPTH)).encode())


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def _canonical(value: Any, depth: int) -> object:
    """Equal values give equal text, NaNs included, and nothing is abbreviated as an array's `repr` is."""
    if type(value) in _ATOMS:
        return value
    if not depth:
        return type(value).__name__
    if isinstance(value, list | tuple | deque):
        if _ATOMS.issuperset(map(type, value)):
            return value
        return [_canonical(item, depth - 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return _canonical(value.tolist(), depth - 1)
        return value.shape, value.dtype.str, xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, Mapping | Set):
        members = value.items() if isinstance(value, Mapping) else value
        return type(value).__name__, sorted(repr(_canonical(member, depth - 1)) for member in members)
    if _is_tensor(value):
        return _canonical(_to_array(value), depth - 1)
    if is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, [
            _canonical(getattr(value, each.name), depth - 1) for each in fields(value)
        ]
    is_ours = type(value).__module__.partition(".")[0] in ("npusim", "npurt")
    if is_ours or isinstance(value, type | ModuleType | FunctionType | BaseException):
        return without_addresses(repr(value))
    return without_addresses(repr(value)), _canonical(_attributes(value), depth // 2)


def _attributes(value: object) -> dict[str, Any]:
    slots = (
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    )
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, View) or (torch is not None and isinstance(value, torch.Tensor))


def _to_array(tensor: Any) -> Any:
    try:
        host = tensor.detach().cpu()
        try:
            return np.array(host.numpy())
        except (TypeError, RuntimeError):  # A type, or a lazy conjugate, that numpy has no form for.
            return np.array(host.tolist())
    except NoDataError:
        return f"a tensor of shape {tuple(tensor.shape)} with no data"
