"""Replace torch's functions and classes with ours, or with stand-ins that refuse."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from npurt import current_runtime
from npusim.torch._namespaces import private


def replace_builtin(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function written in C++, so that the rest of torch still takes it for the original."""
    original = getattr(owner, name)
    functools.update_wrapper(replacement, original)
    # Pickle finds a function by these, and must find ours.
    replacement.__module__ = owner.__module__ if isinstance(owner, type) else owner.__name__
    replacement.__qualname__ = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
    private.register_replacement(original, replacement)
    setattr(owner, name, replacement)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorate `function(original, *args, **kwargs)` to have it called in the place of `owner.name`."""

    def install(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        replace_builtin(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return install


def refuse(name: str) -> NoReturn:
    """Raise `NotSimulatedError`. The run's summary lists `name` even if the program catches it."""
    raise current_runtime().refuse(name)


def refusal(name: str, original: Any = None) -> Any:
    """A stand-in that refuses when called. A class gets a class, for annotations and subclasses."""

    def refused(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(name)

    short_name = name.rpartition(".")[2]
    if isinstance(original, type) or (original is None and short_name[0].isupper()):
        static_methods = {
            attribute: staticmethod(refusal(f"{name}.{attribute}"))
            for attribute, value in getattr(original, "__dict__", {}).items()
            if isinstance(value, staticmethod | classmethod) and not attribute.startswith("_")
        }
        stand_in: Any = type(short_name, (), {**static_methods, "__new__": refused})
    else:
        stand_in = refused if original is None else functools.wraps(original)(refused)
        stand_in.__name__ = stand_in.__qualname__ = short_name
    stand_in.__doc__ = f"npusim does not simulate {name}."
    stand_in.refused_by_npusim = name
    return stand_in
