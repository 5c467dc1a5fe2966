"""Replacing functions of the C library, for every other library of this process.

A library calls a function of another through a slot that the dynamic linker fills. Its ELF relocations say
which slot belongs to which name.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_RELOCATION = np.dtype([("offset", "u8"), ("type", "u4"), ("symbol", "u4"), ("addend", "i8")])
_SYMBOL = np.dtype([("name", "u4"), ("info", "u2"), ("section", "u2"), ("value", "u8"), ("size", "u8")])
_SEGMENT = np.dtype(
    {
        "names": ["type", "address", "size"],
        "formats": ["u4", "u8", "u8"],
        "offsets": [0, 16, 40],
        "itemsize": 56,
    }
)
_SLOT_RELOCATIONS = (6, 7)  # R_X86_64_GLOB_DAT and R_X86_64_JUMP_SLOT
_PT_DYNAMIC = 2
_PT_GNU_RELRO = 0x6474E552
_DT_STRTAB = 5
_DT_SYMTAB = 6
# The tags of each table's address and size: DT_RELA with DT_RELASZ, and DT_JMPREL with DT_PLTRELSZ.
_RELOCATION_TABLES = ((7, 8), (23, 2))


class _Library(ctypes.Structure):
    """The start of `struct dl_phdr_info`."""

    _fields_ = (
        ("base", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("segments", ctypes.c_uint64),
        ("segment_count", ctypes.c_uint16),
    )


class Redirection:
    """`replacements` holds the address of a function for each name."""

    def __init__(self, replacements: Mapping[str, int]) -> None:
        self._replacements = {name.encode(): address for name, address in replacements.items()}
        self._done: set[int] = set()
        self._module_count = 0

    def extend_to_new_libraries(self) -> None:
        # Listing the libraries is slow, and a new one nearly always comes with a new module.
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        for library in _libraries():
            if library.segments not in self._done:
                self._done.add(library.segments)
                self._redirect(library)

    def _redirect(self, library: _Library) -> None:
        segments = _array(library.segments, library.segment_count, _SEGMENT).tolist()
        places = {kind: range(library.base + at, library.base + at + size) for kind, at, size in segments}
        if _PT_DYNAMIC not in places:
            return
        read_only = places.get(_PT_GNU_RELRO, range(0))
        for name, slot in _imports(library.base, places[_PT_DYNAMIC]):
            if name in self._replacements:
                _write(slot, self._replacements[name], read_only)


def _libraries() -> list[_Library]:
    found = []

    def note(library: Any, size: int, data: int) -> int:
        found.append(_Library.from_buffer_copy(library.contents))
        return 0

    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.CDLL(None).dl_iterate_phdr(signature(note), None)
    return found


def _imports(base: int, dynamic: range) -> Iterator[tuple[bytes, int]]:
    """The names that a library takes from others, each with the address of its slot."""
    entries = _array(dynamic.start, len(dynamic) // 16, np.dtype("u8, u8")).tolist()
    tags = dict(reversed(entries))

    def address_of(tag: int) -> int:
        # Some dynamic linkers add the base to these entries, and some do not.
        value: int = tags[tag]
        return value if value >= base else base + value

    for table, size in _RELOCATION_TABLES:
        if not tags.get(size):
            continue
        relocations = _array(address_of(table), tags[size] // _RELOCATION.itemsize, _RELOCATION)
        slots = relocations[np.isin(relocations["type"], _SLOT_RELOCATIONS)]
        symbol_count = int(slots["symbol"].max(initial=0)) + 1
        symbols = _array(address_of(_DT_SYMTAB), symbol_count, _SYMBOL)[slots["symbol"]]
        is_imported = symbols["section"] == 0
        names = address_of(_DT_STRTAB)
        for name, offset in zip(
            symbols["name"][is_imported].tolist(), slots["offset"][is_imported].tolist(), strict=True
        ):
            yield ctypes.string_at(names + name), base + offset


def _write(slot: int, value: int, read_only: range) -> None:
    page = slot - slot % mmap.PAGESIZE
    # The linker leaves the last page of that range writable, unless the range fills it.
    is_read_only = slot in read_only and page + mmap.PAGESIZE <= read_only.stop
    mprotect = ctypes.PyDLL(None).mprotect
    if mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
        ctypes.c_uint64.from_address(slot).value = value
        if is_read_only:
            mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ)


def _array(address: int, count: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
