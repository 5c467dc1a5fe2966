"""The folder through which the processes of a run reach the first one. See Note [Child processes]."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

# A note is a file of a few words about one process. Its kind says what they are:
#
#   python     the command of a Python process that has found the mailbox
#   launched   the command of any process, from the one that started it
#   starting   nothing: a process is on its way, and its id is not known yet
#   doubted    a reason, and a Python command that may not find the mailbox
#   unchecked  a reason, and the command of a process that needed npusim and could not load it
NoteKind: TypeAlias = Literal["python", "launched", "starting", "doubted", "unchecked"]


class Note(NamedTuple):
    pid: int
    words: list[str]
    #: When it was left, by `time.time`.
    time: float


class Mailbox:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def leave_note(self, kind: NoteKind, pid: int, words: Sequence[str]) -> str:
        """Returns its path."""
        path = self.path(f"{kind}-{pid}-{os.urandom(4).hex()}")
        with suppress(OSError), open(path, "wb") as file:  # The run may be over.
            file.write(os.fsencode("\0".join(words)))
        return path

    def notes(self, kind: NoteKind) -> Iterator[Note]:
        for name in self.names(kind):
            with suppress(FileNotFoundError), open(self.path(name), "rb") as file:
                words = os.fsdecode(file.read()).split("\0")
                yield Note(int(name.split("-")[1]), words, os.fstat(file.fileno()).st_mtime)

    def names(self, kind: str) -> list[str]:
        """Those of the files of one kind. Raises OSError if the folder has been removed."""
        return sorted(name for name in os.listdir(self.folder) if name.startswith(f"{kind}-"))
