"""Fixing all that would differ between two runs of a program, other than its schedule."""

from __future__ import annotations

import gc
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

import npusim.torch
from npusim.torch._compat import importing


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """The collector would free cycles of tensors at other moments in each run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def seed_generators() -> None:
    random.seed(0)
    np.random.seed(0)
    _seed_torch_if_imported()
    if npusim.torch.installed():
        from npusim.torch._backend import generators  # It imports torch.

        generators.default_generator.cache_clear()


def _seed_torch_if_imported() -> None:
    if torch_random := sys.modules.get("torch.random"):
        torch_random.default_generator.manual_seed(0)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        yield


def environment_with_fixed_hashes() -> dict[str, str]:
    """For new processes, in all of which a set of strings then has one order."""
    return {"PYTHONHASHSEED": "0", **os.environ}


def prepare_process(spelling: str | None) -> None:
    """For a process that exists to run the program: make it alike whether or not a run has imported torch yet."""
    npusim.torch.install_on_import(spelling)
    if spelling is not None:
        npusim.torch.install()
    seed_generators()
    importing.after_import("torch.random", _seed_torch_if_imported)
