"""Replay tokens. Users store them, so a change to the format or to the choices needs a new version.

A token is its version, then `d` (departures) or `p` (a PCT lottery), then lower-case base 32 of: one check
byte, four bytes of fingerprint, and unsigned LEB128 numbers. The numbers are the count of fatal labels and
those labels, and then either a gap and an option for each departure, or the seed, the depth and the length.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from zlib import crc32

from npurt import ConfigError
from npusim.exploring.choices import Choice, Lottery, Plan

VERSION = 1
# The fingerprint of a run that never ended.
NO_FINGERPRINT = 0
MAX_DEPTH = 1000

_SHAPE = re.compile(r"([0-9]{1,4})([a-z])([a-z2-7]+)")


def encode(plan: Plan, choices: Sequence[Choice], fingerprint: int) -> str:
    """The shortest token for a run, which made these choices under this plan."""
    departures: list[int] = []
    previous = -1
    for choice in choices:
        if choice.taken:
            departures += choice.number - previous - 1, choice.taken
            previous = choice.number
    forms = {"d": departures} | ({"p": list(plan.lottery)} if plan.lottery else {})
    tokens = []
    for form, numbers in forms.items():
        body = fingerprint.to_bytes(4, "big") + bytes(_pack([len(plan.fatal), *plan.fatal, *numbers]))
        text = base64.b32encode(_check_byte(form, body) + body).decode().rstrip("=").lower()
        tokens.append(f"{VERSION}{form}{text}")
    return min(tokens, key=len)


def decode(token: str) -> tuple[Plan, int]:
    """The plan and the fingerprint. Raises ConfigError."""
    shown = token if len(str(token)) < 60 else f"{token[:57]}..."
    damaged = ConfigError(f"{shown!r} is not a replay token, or not the whole of one")
    match = _SHAPE.fullmatch(token.strip().lower()) if isinstance(token, str) else None
    if match is None:
        raise damaged
    version, form, text = match.groups()
    if int(version) != VERSION:
        raise ConfigError(
            f"the token is of version {version}, and this npusim reads {VERSION}: explore again"
        )
    try:
        data = base64.b32decode(text.upper() + "=" * (-len(text) % 8))
        count, *numbers = _unpack(data[5:])
    except ValueError:
        raise damaged from None
    fatal, numbers = tuple(numbers[:count]), numbers[count:]
    fingerprint = int.from_bytes(data[1:5], "big")
    if data[:1] != _check_byte(form, data[1:]):
        raise damaged
    if form == "p" and len(numbers) == 3 and numbers[1] <= MAX_DEPTH:
        return Plan(fatal=fatal, lottery=Lottery(*numbers)), fingerprint
    if form != "d" or len(numbers) % 2:
        raise damaged
    departures, number = [], -1
    for gap, taken in zip(numbers[::2], numbers[1::2], strict=True):
        number += gap + 1
        departures.append(Choice(number, 0, 0, 0, taken))
    return Plan(tuple(departures), fatal, by_number=True), fingerprint


def _check_byte(form: str, body: bytes) -> bytes:
    return bytes([crc32(form.encode() + body) & 0xFF])


def _pack(numbers: Iterable[int]) -> Iterator[int]:
    for number in numbers:
        while number > 0x7F:
            yield number & 0x7F | 0x80
            number >>= 7
        yield number


def _unpack(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if shift > 70:
            break
        if byte < 0x80:
            yield number
            number = shift = 0
    if shift:
        raise ValueError("a number is cut short or too long")
