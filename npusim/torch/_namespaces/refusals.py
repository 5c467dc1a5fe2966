"""Refusing, by name, what npusim does not simulate."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from npurt import current_runtime


def refuse(name: str) -> NoReturn:
    """Raise `NotSimulatedError`. The run's summary lists `name` even if the program catches it."""
    raise current_runtime().refuse(name)


def refusal(name: str, original: Any = None) -> Any:
    """A stand-in that refuses when called. A class gets a class, for annotations and subclasses."""

    def refused(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(name)

    short_name = name.rpartition(".")[2]
    if original is None:
        is_class = short_name[0].isupper()
    else:
        is_class = isinstance(original, type)

    stand_in: Any
    if is_class:
        stand_in = type(short_name, (), {**_refused_static_methods(name, original), "__new__": refused})
    else:
        stand_in = refused if original is None else functools.wraps(original)(refused)
        stand_in.__name__ = stand_in.__qualname__ = short_name
    stand_in.__doc__ = f"npusim does not simulate {name}."
    stand_in.refused_by_npusim = name
    return stand_in


def _refused_static_methods(name: str, original: type | None) -> dict[str, Any]:
    """Stand-ins for the public methods of a class that can be called without an instance."""
    return {
        attribute: staticmethod(refusal(f"{name}.{attribute}"))
        for attribute, value in getattr(original, "__dict__", {}).items()
        if isinstance(value, staticmethod | classmethod) and not attribute.startswith("_")
    }
