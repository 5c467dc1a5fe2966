"""Quantities as people type them: `16GiB`, `25 GB/s`, `10us`."""

import re
import reprlib
from fractions import Fraction
from typing import Literal

from npurt.support.errors import ConfigError

Dimension = Literal["size", "time", "bandwidth", "compute rate", "frequency"]

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)}
_FRACTIONS = {"n": 1, "u": 10**3, "µ".casefold(): 10**3, "m": 10**6, "": 10**9}
_SIZES = {f"{prefix}b": factor for prefix, factor in (_DECIMAL | _BINARY).items()}
# In bytes, nanoseconds, and bytes, operations or cycles a second. Keys are case-folded.
_UNITS: dict[Dimension, dict[str, int]] = {
    "size": {"": 1, **_SIZES},
    "time": {f"{prefix}{unit}": factor for prefix, factor in _FRACTIONS.items() for unit in ("s", "sec")},
    "bandwidth": {f"{unit}{per}": factor for unit, factor in _SIZES.items() for per in ("/s", "/sec", "ps")},
    "compute rate": {
        f"{prefix}flop{per}": factor for prefix, factor in _DECIMAL.items() for per in ("s", "/s")
    },
    "frequency": {f"{prefix}hz": factor for prefix, factor in _DECIMAL.items()},
}
_EXAMPLES = {
    "size": "16 GiB",
    "time": "10 us",
    "bandwidth": "25 GB/s",
    "compute rate": "50 TFLOP/s",
    "frequency": "1.8 GHz",
}
_QUANTITY = re.compile(
    r"\s*([-+]?(?:\d{1,30}(?:_\d{3}){0,9}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,2})?)(.*)", re.ASCII
)


def parse(value: object, dimension: Dimension, name: str) -> int:
    """A quantity that is not negative, in its dimension's base unit. Only a size or zero may lack a unit."""
    match = _QUANTITY.fullmatch(str(value).strip())
    unit = "".join(match[2].split()) if match else ""
    factor = _UNITS[dimension].get(unit.casefold())
    if match and not unit and Fraction(match[1]) == 0:
        return 0
    if not match or factor is None:
        raise ConfigError(
            f"{name} must be a {dimension} such as '{_EXAMPLES[dimension]}', not {shown(value)}"
        )
    # "16gb" is only lazy typing, but "25 Gb/s" and "25 gbps" are how bits are written.
    if "b" in unit and (not unit.islower() or unit.endswith("bps")):
        raise ConfigError(
            f"{name} is {shown(value)}, which reads as bits; give it in bytes, with a capital B"
        )
    amount = Fraction(match[1]) * factor
    if amount < 0:
        raise ConfigError(f"{name} cannot be negative, but is {shown(value)}")
    return round(amount)


def spell(amount: int, dimension: Dimension) -> str:
    """Text for `parse`: exact for a size, and otherwise to five digits."""
    if dimension == "size":
        power = max(power for power in range(6) if amount % 1024**power == 0) if amount else 0
        return f"{amount // 1024**power} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
    unit = _EXAMPLES[dimension].split()[1]
    return f"{amount / _UNITS[dimension][unit.casefold()]:.5g} {unit}"


def shown(value: object) -> str:
    """A value for a one-line message, however long it is."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 100
    return short.repr(value)
