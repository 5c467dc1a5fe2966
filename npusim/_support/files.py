"""Writing output files so that a crash or a full disk never spoils a good one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only once it has been written whole."""
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a terminal holds nothing to lose, and must not be replaced by a file.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    # Not named after the target, whose name may be as long as a name can be.
    draft = target.with_name(f".npusim-{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
