"""Dimension names, as PyTorch had them up to 2.12: a name or None for each dimension."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from types import EllipsisType

Names = tuple[str | None, ...]
Pattern = Iterable[str | EllipsisType | None]


def checked(names: Pattern, rank: int) -> Names:
    result = []
    for name in (names,) if isinstance(names, str) else names:
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise RuntimeError(f"Invalid name: a valid identifier or None is needed, got: {name!r}")
        if name is not None and name in result:
            raise RuntimeError(f"Cannot construct a tensor with duplicate names. Got {name!r} twice.")
        result.append(name)
    if len(result) != rank:
        raise RuntimeError(
            f"Number of names ({len(result)}) and number of dimensions in tensor ({rank}) do not match. "
            f"Attempted to create a tensor with names {result}"
        )
    return tuple(result)


def _filled(pattern: Pattern, names: Names) -> Names:
    """Let an ellipsis stand for the present names of the dimensions that it covers."""
    given = list(pattern)
    for position, name in enumerate(given):
        if name is ... or name == "...":
            given[position : position + 1] = names[position : len(names) - (len(given) - position - 1)]
            break
    return checked(given, len(names))


def renamed(names: Names, pattern: Pattern, mapping: Mapping[str, str | None]) -> Names:
    if pattern and mapping:
        raise RuntimeError("rename: this takes either positional or keyword arguments, but not both")
    if pattern == (None,):
        return (None,) * len(names)
    if pattern:
        return _filled(pattern, names)
    for old in mapping:
        position_of(old, names)
    return checked([name and mapping.get(name, name) for name in names], len(names))


def refined(names: Names, pattern: Pattern) -> Names:
    """Name unnamed dimensions. One that has a name must keep it."""
    result = _filled(pattern, names)
    for dim, (old, new) in enumerate(zip(names, result, strict=True)):
        if old not in (None, new):
            raise RuntimeError(
                f"refine_names: cannot coerce Tensor{list(names)} to Tensor{list(result)} "
                f"because {old!r} is different from {new!r} at index {dim}"
            )
    return result


def position_of(name: str, names: Names) -> int:
    if name not in names:
        raise RuntimeError(f"Name {name!r} not found in Tensor{list(names)}.")
    return names.index(name)


def unified(first: Names, second: Names) -> Names:
    """The names of a broadcast. Counting from the right, two names must match, and None matches any."""
    subject = f"when attempting to broadcast dims {list(first)} and dims {list(second)}"
    result = []
    for a, b in zip_longest(reversed(first), reversed(second)):
        if a and b and a != b:
            raise RuntimeError(
                f"Error {subject}: dim {a!r} and dim {b!r} are at the same position from the right "
                "but do not match."
            )
        if a != b and (a or b) in (second if a else first):
            raise RuntimeError(
                f"Misaligned dims {subject}: dim {a or b!r} appears in a different position from the right "
                "across both lists."
            )
        result.append(a or b)
    return tuple(reversed(result))
