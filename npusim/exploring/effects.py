"""Whether a user's kernel does something in Python that its `reads` and `writes` do not tell."""

from __future__ import annotations

import dis
import inspect
from collections.abc import MutableMapping, MutableSequence, MutableSet
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType, NoneType

from npurt import Task
from npusim._native import operators

_INERT = int, float, str, bytes, NoneType, ModuleType
_CONTAINERS = MutableMapping, MutableSequence, MutableSet
_MUTATORS = frozenset({"add", "append", "appendleft", "extend", "insert", "pop", "setdefault", "update"})


def acts_on_python(task: Task) -> bool:
    """Whether the task is a user's kernel that prints or records something.

    One with no `writes` has no other purpose, unless it can reach nothing to change and so only takes time. One
    with `writes` often reaches objects that it only reads, so it counts only if its own code shows more.
    """
    assert task.command is not None
    action = task.command.action
    if not isinstance(action, partial) or action.func is not operators._call_kernel:
        return False
    kernel, bound = action.args[0], list[object]()
    while isinstance(kernel, partial):
        bound += *kernel.args, *kernel.keywords.values()
        kernel = kernel.func
    if not isinstance(kernel, FunctionType):
        return not task.command.writes
    if _prints_or_assigns(kernel.__code__):
        return True
    if task.command.writes and _MUTATORS.isdisjoint(kernel.__code__.co_names):
        return False
    try:
        names = inspect.getclosurevars(kernel)
    except ValueError:  # It shares a variable that has no value yet.
        return True
    reached = [*bound, *names.nonlocals.values(), *names.globals.values(), *(kernel.__defaults__ or ())]
    if task.command.writes:
        return any(isinstance(each, _CONTAINERS) for each in reached)
    return not all(isinstance(each, _INERT) for each in reached)


@lru_cache(1024)
def _prints_or_assigns(code: CodeType) -> bool:
    return "print" in code.co_names or any(
        each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )
