"""Which `launch` kernels give choices under a version 1 replay token.

A token counts its choices, so its meaning depends on which kernels give one. Version 1 chose them by reading
their code. The rule below is part of that format and must never change. It is a poor guess at side effects,
and nothing else may use it: see Note [Side effects].
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import MutableMapping, MutableSequence, MutableSet
from functools import partial
from types import CodeType, FunctionType, ModuleType, NoneType

from npurt import Command
from npusim._native.operators import UsersKernel

_UNCHANGING = (int, float, str, bytes, NoneType, ModuleType)
_CONTAINERS = (MutableMapping, MutableSequence, MutableSet)
_CHANGING_METHODS = {"add", "append", "appendleft", "extend", "insert", "pop", "setdefault", "update"}


def gives_choices(command: Command) -> bool:
    if not isinstance(command.action, UsersKernel):
        return False
    function = command.action.function
    reached: list[object] = []
    while isinstance(function, partial):
        reached += [*function.args, *function.keywords.values()]
        function = function.func
    if not isinstance(function, FunctionType):
        return not command.writes
    if _prints_or_assigns(function.__code__):
        return True
    if command.writes and _CHANGING_METHODS.isdisjoint(function.__code__.co_names):
        return False
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # It shares a variable that has no value yet.
        return True
    reached += [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]
    if command.writes:
        return any(isinstance(each, _CONTAINERS) for each in reached)
    return not all(isinstance(each, _UNCHANGING) for each in reached)


def _prints_or_assigns(code: CodeType) -> bool:
    return "print" in code.co_names or any(
        each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )
