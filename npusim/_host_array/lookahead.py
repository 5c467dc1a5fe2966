"""Seeing from the caller's source that a view is about to be read by code that calls no hook.

The view is followed outwards through the expression that is being evaluated, as in `np.asarray(a)[2:].sum()`.
None of the user's code is run for that. Every doubt is settled as "not read", so this raises no false alarm.
"""

import ast
import inspect
import io
import linecache
import operator
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import numpy as np

from npusim._host_array import uses
from npusim._host_array.uses import Array

_UNKNOWN: Any = object()
# These give a view that reports nothing, unless their arguments force a copy.
_CONVERTERS = (np.array, np.asarray, np.ascontiguousarray, np.from_dlpack, memoryview)
_READING_BUILTINS = (bytes, bytearray, float, int, max, min, sorted, sum)
_OBJECT_DTYPES = (object, np.object_, "object", "O")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def caller() -> FrameType:
    """The frame that called npusim."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("npusim."):
        frame = frame.f_back
    return frame


class Lookahead:
    """The instruction that a frame is at. Methods take a plain array, and return the part that will be read."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.node, self.parents = _expression_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti)

    def once_made(self, view: Array, maker: str) -> Array | None:
        """For a watched view that is being made. `maker` is a method's name, or "[]"."""
        match self.node:
            case ast.Call(func=ast.Attribute(attr=name)) if name == maker:
                return self._follow(view, self.node, watched=True)
            case ast.Subscript(ctx=ast.Load()) if maker == "[]":
                return self._follow(view, self.node, watched=True)
        return None

    def once_converted(self, view: Array) -> Array | None:
        """For a watched view that numpy is converting."""
        match self.node:
            case ast.Subscript(ctx=ast.Store(), value=target):
                return view if self._holds_numbers(target) else None
            case ast.Call(func=name, args=[first, *_]) as call:
                function = self._value(name)
                if function is np.ndarray.dot:
                    return view
                if _is_among(function, _CONVERTERS):
                    listed = isinstance(first, ast.List | ast.ListComp | ast.Tuple)
                    return self._convert(view, call, listed or type(self._value(first)) in (list, tuple))
        return None

    def _follow(self, view: Array, node: ast.AST, watched: bool = False) -> Array | None:
        """`view` is the value of `node`. If it is still watched, the uses that report themselves are left out."""
        parent = self.parents.get(node)
        match parent:
            case ast.Assign(targets=[ast.Subscript(value=target)], value=value) if value is node:
                return view if self._holds_numbers(target) else None
            case ast.Call(args=[first, *_]) if first is node:
                return self._pass(view, parent, watched)
            case _ if watched:
                return None
            case ast.Subscript(value=whole, slice=index, ctx=ast.Load()) if whole is node:
                return self._index(view, self._value(index), parent)
            case ast.Attribute(attr="T"):
                return self._follow(view.T, parent)
            case ast.Attribute(attr=name):
                call: Any = self.parents.get(parent)
                return self._method(view, name, call) if getattr(call, "func", None) is parent else None
            case ast.BinOp(left=a, right=b) | ast.Compare(left=a, comparators=[b], ops=[_]):
                other = self._value(b if a is node else a)
                identity = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot)
                return view if isinstance(other, int | float | np.ndarray) and not identity else None
        return None

    def _pass(self, view: Array, call: ast.Call, watched: bool) -> Array | None:
        """`view` is the first argument of `call`."""
        function = self._value(call.func)
        if _is_among(function, _CONVERTERS):
            return self._convert(view, call)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "write":
            return view if isinstance(self._value(call.func.value), io.BufferedIOBase | io.FileIO) else None
        if watched:
            return view if function is bytearray else None
        reads = isinstance(function, np.ufunc) or _is_among(function, _READING_BUILTINS)
        if type(function) is type(np.sum):
            reads = function.__name__ not in uses.SPARING_FUNCTIONS
        return view if reads and _is_plain(call.args[1:], call.keywords) else None

    def _convert(self, view: Array, call: ast.Call, listed: bool = False) -> Array | None:
        function = self._value(call.func)
        if function is np.array and all(each.arg not in ("copy", None) for each in call.keywords):
            # An array of objects may only hold the view.
            options = map(self._value, [*call.args[1:], *(each.value for each in call.keywords)])
            return (
                None
                if any(type(each) in (type, str) and each in _OBJECT_DTYPES for each in options)
                else view
            )
        result = self._try(function, [view] if listed else view, call.args[1:], call.keywords)
        if result is _UNKNOWN or np.asarray(result).dtype.hasobject:
            return None
        return self._follow(np.asarray(result), call) if np.may_share_memory(result, view) else view

    def _method(self, view: Array, name: str, call: ast.Call) -> Array | None:
        if name in uses.READING_METHODS:
            return view if _is_plain(call.args, call.keywords) else None
        if name not in uses.VIEWING_METHODS:
            return view if name == "item" and view.size == 1 else None
        result = self._try(getattr(np.ndarray, name), view, call.args, call.keywords)
        if result is _UNKNOWN:
            return None
        return self._follow(result, call) if np.may_share_memory(result, view) else view

    def _index(self, view: Array, key: Any, node: ast.AST) -> Array | None:
        try:
            if not uses.is_basic(key):
                return None
            part: Array = view[uses.as_view(key)]
            return self._follow(part, node) if isinstance(view[key], np.ndarray) else part
        except (IndexError, TypeError, ValueError):  # The user's own attempt will raise it.
            return None

    def _try(self, function: Any, first: object, args: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        """Make one of numpy's calls ahead of the user, if all its arguments are known."""
        rest = [self._value(each) for each in args]
        named = {str(each.arg): self._value(each.value) for each in keywords}
        if any(each is _UNKNOWN for each in (*rest, *named.values())):
            return _UNKNOWN
        try:
            return function(first, *rest, **named)
        except (TypeError, ValueError, BufferError):
            return _UNKNOWN

    def _holds_numbers(self, target: ast.expr) -> bool:
        array = self._value(target)
        while array is _UNKNOWN and isinstance(target, ast.Subscript):  # Part of an array is an array.
            target = target.value
            array = self._value(target)
        return isinstance(array, np.ndarray) and not array.dtype.hasobject

    def _value(self, node: ast.AST | None) -> Any:
        """The value of an expression that can be looked up without running any code, or else `_UNKNOWN`."""
        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return _variable(self.frame, name)
            case ast.Attribute(value=owner, attr=name):
                return inspect.getattr_static(self._value(owner), name, _UNKNOWN)
            case ast.UnaryOp(op=ast.USub(), operand=operand) if type(value := self._value(operand)) is int:
                return -value
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                a, b = self._value(left), self._value(right)
                return _ARITHMETIC[type(op)](a, b) if type(a) is type(b) is int else _UNKNOWN
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*map(self._value, (lower, upper, step)))
            case ast.Tuple(elts=items):
                return tuple(map(self._value, items))
            case ast.Subscript(value=whole, slice=index):
                items, key = self._value(whole), self._value(index)
                if type(items) is dict and type(key) in (int, str):
                    return items.get(key, _UNKNOWN)
                if type(items) in (list, tuple) and type(key) is int and -len(items) <= key < len(items):
                    return items[key]
        return _UNKNOWN


def _is_plain(args: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    """Whether the rest of a call's arguments hold no mask, and nothing that might wait for the device."""
    nodes = (node for each in (*args, *keywords) for node in ast.walk(each))
    waits = any(isinstance(node, ast.Call | ast.Await) for node in nodes)
    return not waits and all(each.arg not in ("where", None) for each in keywords)


def _is_among(function: object, functions: tuple[object, ...]) -> bool:
    return any(function is each for each in functions)


def _variable(frame: FrameType, name: str) -> object:
    variables = frame.f_locals
    value = variables.get(name, frame.f_globals.get(name, frame.f_builtins.get(name, _UNKNOWN)))
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # Before Python 3.13 this is a copy kept by the frame, in which deleted tensors would live on.
        variables.clear()
    return value


@lru_cache(1024)
def _expression_at(code: CodeType, file: str, offset: int) -> tuple[ast.AST | None, dict[ast.AST, ast.AST]]:
    """The call or subscript that an instruction carries out, and the parent of each node in its file."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    parents, by_end = _parsed("".join(linecache.getlines(file)))
    return by_end.get((line, column)), parents


@lru_cache(16)
def _parsed(source: str) -> tuple[dict[ast.AST, ast.AST], dict[tuple[int | None, int | None], ast.AST]]:
    """Each node's parent, and the calls and subscripts by the position of their closing bracket."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file has changed, or is a notebook's cell.
        return {}, {}
    parents = {node: parent for parent in ast.walk(tree) for node in ast.iter_child_nodes(parent)}
    ends = (node for node in parents if isinstance(node, ast.Call | ast.Subscript))
    return parents, {(node.end_lineno, node.end_col_offset): node for node in ends}
