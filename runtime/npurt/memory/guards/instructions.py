"""How many bytes an x86-64 instruction touches. A fault gives only the address of the first.

Only the usual moves and arithmetic are known. Any other instruction counts as one byte, which is never too many.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count, islice
from typing import NamedTuple

# The registers as a signal's handler gets them, and their places there.
_Registers = ctypes.c_uint64 * 18
_RDI, _RSI, _RAX, _RCX, _RIP, _FLAGS = 8, 9, 13, 14, 16, 17
_BY_NUMBER = (_RAX, _RCX, 12, 11, 15, 10, _RSI, _RDI, *range(8))
_BACKWARDS = 1 << 10

# Prefixes. Before a vector instruction, the first three choose among its forms.
_WORD = 0x66
_SINGLE = 0xF3
_DOUBLE = 0xF2
_OTHER_PREFIXES = (0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x67, 0xF0)
_PREFIX_BY_NUMBER = (None, _WORD, _SINGLE, _DOUBLE)

# Opcodes with no escape byte: moves and arithmetic on a whole general register.
_GENERAL = {*range(0x01, 0x40, 8), *range(0x03, 0x40, 8), 0x81, 0x83, 0x85, 0x87, 0x89, 0x8B, 0xC7}
# Opcodes after 0F.
_FLOATS = {0x10, 0x11, 0x28, 0x29, 0x2B, 0x51, *range(0x54, 0x5B), *range(0x5C, 0x60), 0xC2}
_INTEGERS = {*range(0x64, 0x67), 0x6F, *range(0x74, 0x77), 0x7F, 0xD4, 0xD5, *range(0xD8, 0xE0), 0xE7}
_INTEGERS |= {*range(0xE8, 0xF1), *range(0xF4, 0xF7), *range(0xF8, 0xFF)}
_HALF_VECTORS = {0x12, 0x13, 0x16, 0x17, 0xD6}
# Opcodes after 0F 38: fused multiplication and addition, and more arithmetic on integers.
_WHOLE_VECTORS = {high + low for high in (0x90, 0xA0, 0xB0) for low in (0x6, 0x7, 0x8, 0xA, 0xC, 0xE)}
_WHOLE_VECTORS |= {0x00, 0x04, 0x1C, 0x1D, 0x1E, 0x29, 0x2A, 0x2B, *range(0x37, 0x41)}
# Those that widen each element as they load it, and by which factor.
_WIDENING = {0x13: 2} | {high + low: by for high in (0x20, 0x30) for low, by in enumerate((2, 4, 8, 2, 4, 2))}
# Those that load one element and repeat it, and its size.
_REPEATING = {0x18: 4, 0x19: 8, 0x58: 4, 0x59: 8, 0x79: 2}

# These load whole vectors past the end of their argument, and ignore the extra bytes.
_OVERREADING_FUNCTIONS = ("memcmp", "__memcmpeq", "memchr", "memrchr", "strlen", "strnlen", "strchr")


class _Instruction(NamedTuple):
    opcode: int
    #: 0 for no escape, 1 for 0F, 2 for 0F 38.
    table: int
    prefix: int | None
    has_64_bit_operand: bool
    vector_bytes: int = 16
    #: Whether it is masked, or repeats one element.
    touches_part: bool = False
    #: The bits X and B, which extend the numbers of the index and base registers.
    extensions: int = 0
    #: Whether a displacement of one byte counts in operands, and not in bytes.
    scales_displacement: bool = False


@lru_cache(4096)
def width_at(address: int) -> int:
    if _function_at(address) in _overreading_functions():
        return 1
    return width_of(_bytes_from(address))


def width_from(address: int, registers_address: int) -> int:
    """How many bytes from `address` on are touched by the instruction at which these registers stand."""
    registers = _Registers.from_address(registers_address)
    width = width_at(registers[_RIP])
    if width == 1:
        return 1
    code = _bytes_from(registers[_RIP])
    start = _operand_address(_decode(code), code, width, registers)
    return start + width - address if start <= address < start + width else 1


def _operand_address(
    instruction: _Instruction, code: Iterator[int], width: int, registers: ctypes.Array[ctypes.c_uint64]
) -> int:
    """Base + index × scale + displacement, from the bytes after the opcode. 0 if it has no base register."""
    mode, base = divmod(next(code), 64)
    base &= 7
    address = 0
    if base == 4:  # A second byte gives the scale, the index and the base.
        fields = next(code)
        base = fields & 7
        index = (fields >> 3 & 7) + (8 if instruction.extensions & 2 else 0)
        if index != 4:
            address = registers[_BY_NUMBER[index]] << (fields >> 6)
    if (mode, base) == (0, 5):
        return 0
    address += registers[_BY_NUMBER[base + (8 if instruction.extensions & 1 else 0)]]
    displacement = int.from_bytes(islice(code, {1: 1, 2: 4}.get(mode, 0)), "little", signed=True)
    if mode == 1 and instruction.scales_displacement:
        displacement *= width
    return (address + displacement) % (1 << 64)


def width_of(code: Iterator[int]) -> int:
    instruction = _decode(code)
    opcode, table, prefix, has_64_bit_operand, vector_bytes, touches_part, *_ = instruction
    if touches_part:
        return 1
    if table == 0 and opcode in _GENERAL:
        if has_64_bit_operand:
            return 8
        return 2 if prefix == _WORD else 4
    if table == 1:
        return _width_after_0f(instruction)
    if table == 2 and prefix == _WORD:
        return _width_after_0f_38(opcode, vector_bytes)
    return 1


def _width_after_0f_38(opcode: int, vector_bytes: int) -> int:
    if opcode in _WHOLE_VECTORS:
        return vector_bytes
    if opcode in _WIDENING:
        return vector_bytes // _WIDENING[opcode]
    return _REPEATING.get(opcode, 1)


def _width_after_0f(instruction: _Instruction) -> int:
    opcode, _, prefix, has_64_bit_operand, vector_bytes, *_ = instruction
    if (opcode, prefix) in ((0x5A, None), (0xE6, _SINGLE)):  # Conversions to float64.
        return vector_bytes // 2
    if opcode in _FLOATS and prefix == _SINGLE:
        return 4
    if opcode in _FLOATS and prefix == _DOUBLE:
        return 8
    if opcode in _FLOATS:
        return vector_bytes
    if opcode == 0x5B:  # Conversions between float32 and int32.
        return vector_bytes
    if opcode in _INTEGERS and prefix is not None:
        return vector_bytes
    if opcode in _HALF_VECTORS or (opcode, prefix) == (0x7E, _SINGLE):
        return 8
    if opcode in (0x6E, 0x7E):  # movd and movq
        return 8 if has_64_bit_operand else 4
    if opcode in (0xB7, 0xBF):  # movzx and movsx
        return 2
    return 1


def _decode(code: Iterator[int]) -> _Instruction:
    prefix = None
    byte = next(code)
    while byte in _PREFIX_BY_NUMBER or byte in _OTHER_PREFIXES:
        if byte in _PREFIX_BY_NUMBER:
            prefix = byte
        byte = next(code)
    if byte in (0xC4, 0xC5):
        return _decode_vex(code, is_long=byte == 0xC4)
    if byte == 0x62:
        return _decode_evex(code)
    rex = 0
    if byte & 0xF0 == 0x40:
        rex, byte = byte, next(code)
    table = 0
    if byte == 0x0F:
        table, byte = 1, next(code)
    if (table, byte) == (1, 0x38):
        table, byte = 2, next(code)
    return _Instruction(byte, table, prefix, has_64_bit_operand=bool(rex & 8), extensions=rex & 3)


def _decode_vex(code: Iterator[int], is_long: bool) -> _Instruction:
    # The short form leaves the first byte out, and means this one.
    first = next(code) if is_long else 0xE1
    second = next(code)
    return _Instruction(
        opcode=next(code),
        table=first & 0x1F,
        prefix=_PREFIX_BY_NUMBER[second & 3],
        has_64_bit_operand=is_long and bool(second & 0x80),
        vector_bytes=32 if second & 4 else 16,
        extensions=~first >> 5 & 3,
    )


def _decode_evex(code: Iterator[int]) -> _Instruction:
    first, second, third = islice(code, 3)
    return _Instruction(
        opcode=next(code),
        table=first & 7,
        prefix=_PREFIX_BY_NUMBER[second & 3],
        has_64_bit_operand=bool(second & 0x80),
        vector_bytes=16 << (third >> 5 & 3),
        touches_part=bool(third & 0x17),
        extensions=~first >> 5 & 3,
        scales_displacement=True,
    )


def _bytes_from(address: int) -> Iterator[int]:
    return (ctypes.c_uint8.from_address(each).value for each in count(address))


@cache
def _overreading_functions() -> set[int]:
    libc = ctypes.PyDLL(None)
    functions = [libc[name] for name in _OVERREADING_FUNCTIONS if hasattr(libc, name)]
    return {ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions}


def _function_at(address: int) -> int | None:
    with suppress(OSError):
        find = ctypes.PyDLL("libgcc_s.so.1")._Unwind_FindEnclosingFunction
        find.restype = ctypes.c_void_p
        start: int | None = find(ctypes.c_void_p(address + 1))
        return start
    return None


class Repeated:
    """`rep movsb` or `rep stosb`, with which the C library copies and fills. One step would do a single byte."""

    def __init__(self, registers: ctypes.Array[ctypes.c_uint64], copies: bool) -> None:
        self._registers = registers
        self.length: int = registers[_RCX]
        self.target: int = registers[_RDI]
        self.source: int | None = registers[_RSI] if copies else None

    @classmethod
    def at(cls, registers_address: int) -> Repeated | None:
        """The instruction at which these registers stand, if it is one that `carry_out` can do."""
        registers = _Registers.from_address(registers_address)
        code = ctypes.string_at(registers[_RIP], 2)
        if code not in (b"\xf3\xa4", b"\xf3\xaa") or registers[_FLAGS] & _BACKWARDS:
            return None
        found = cls(registers, copies=code == b"\xf3\xa4")
        reads_own_output = found.source is not None and 0 < found.target - found.source < found.length
        return None if reads_own_output else found

    def carry_out(self) -> None:
        """Do all that is left of it, and move the registers past it."""
        registers = self._registers
        if self.source is None:
            ctypes.memset(self.target, registers[_RAX] & 0xFF, self.length)
        else:
            ctypes.memmove(self.target, self.source, self.length)
            registers[_RSI] += self.length
        registers[_RDI] += self.length
        registers[_RCX] = 0
        registers[_RIP] += 2
