"""Noticing that numpy's C code is converting an array, which no protocol announces.

To tell arrays from scalars, numpy looks an object's class up in a dict. That calls the metaclass's `__hash__`,
and if the object has a class to itself, the call says which object it is. Other code hashes classes too, so it
is only a hint to look at what the caller is doing. A numpy that drops the look-up fails the tests of `lookahead`.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any

# A class takes 2 kB. Objects beyond this many at once go unnoticed.
_MOST_CLASSES = 4096


class _Personal(type):
    """A class that is lent to one object at a time."""

    borrower: list[weakref.ref[Any]]

    def __hash__(cls) -> int:
        borrower = cls.borrower[0]() if cls.borrower else None
        if borrower is not None:
            borrower._on_coercion(sys._getframe(1))
        return id(cls) >> 4


class Lender:
    """Lends subclasses of `base`, whose method `_on_coercion` takes the caller's frame and must not raise."""

    def __init__(self, base: type) -> None:
        self._base = base
        self._made = itertools.count()
        self._spare: list[tuple[Any, Any]] = []

    def lend(self, borrower: object) -> None:
        try:
            cls, give_back = self._spare.pop()
        except IndexError:
            if next(self._made) >= _MOST_CLASSES:
                borrower.__class__ = self._base
                return
            cls, give_back = self._make()
        borrower.__class__ = cls
        cls.borrower[:] = (weakref.ref(borrower, give_back),)

    def _make(self) -> tuple[Any, Any]:
        base, spare = self._base, self._spare
        # The borrower is in a list because assigning to a class empties the interpreter's caches for it.
        cls = _Personal(base.__name__, (base,), {"__module__": base.__module__, "borrower": []})
        loan: tuple[Any, Any] = cls, lambda _: spare.append(loan)
        return loan
