"""Whole commands, from start to exit: `npusim run` and pytest, each beside what it cannot do without."""

import compileall
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import Row, best_seconds, show

SCENARIOS = Path(__file__).parents[1] / "scenarios"
NPUSIM = Path(sys.executable).with_name("npusim")
TESTS = """
import pytest

@pytest.mark.parametrize("number", range(200))
def test_nothing(number{fixtures}):
    assert number >= 0
"""


def command(*words: object, folder: Path | None = None) -> Callable[[], object]:
    return partial(subprocess.run, list(map(str, words)), check=True, capture_output=True, cwd=folder)


def beside(case: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> Row:
    our_seconds, their_seconds = best_seconds(ours, theirs, rounds=9)
    return Row(case, our_seconds, peer, their_seconds, "s")


def measure() -> Iterator[Row]:
    # pip compiles what it installs, as it did numpy and trio, but not an editable install.
    for package in ("npusim", "runtime"):
        compileall.compile_dir(SCENARIOS.with_name(package), quiet=1)
    for script, imports in (
        ("staging_buffer.py", "numpy, trio"),
        ("timeouts.py", "numpy, trio"),
        ("torch_prefetch.py", "torch, torch._dynamo"),  # Every optimizer imports the latter.
    ):
        ours, theirs = (
            command(NPUSIM, "run", SCENARIOS / script, "--fixed"),
            command(sys.executable, "-c", f"import {imports}"),
        )
        yield beside(f"npusim run {script}", ours, f"import {imports}", theirs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_plain.py").write_text(TESTS.format(fixtures=""))
        (folder / "test_sim.py").write_text(TESTS.format(fixtures=", sim"))
        pytest = partial(command, sys.executable, "-m", "pytest", "-q", folder=folder)
        without = pytest("-p", "no:npusim", "test_plain.py")
        for case, words in {
            "200 tests that do not use the plugin": ["test_plain.py"],
            "200 tests with the sim fixture": ["test_sim.py"],
            "200 tests under --npusim": ["--npusim", "test_plain.py"],
        }.items():
            yield beside(case, pytest(*words), "pytest without it", without)


if __name__ == "__main__":
    show(measure())
