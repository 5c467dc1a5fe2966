import json
import subprocess
import sys
from typing import NamedTuple

import pytest

WORKER = """\
import npusim

def work(fixed=False):
    host = npusim.ones(4, device="npu").to("cpu", non_blocking=True)
    if fixed:
        npusim.synchronize()
    return host.tolist()

if __name__ == "__main__":
    import sys
    work("--fixed" in sys.argv)
"""
PRELUDE = (
    "import atexit, multiprocessing, os, signal, subprocess, sys, threading, time\nPYTHON = sys.executable\n"
)


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str
    report: dict

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]

    @property
    def races(self):
        """The kind and the two lines of each."""
        return [
            (each["kind"], *(site["line"] for site in each["sites"][:2])) for each in self.report["findings"]
        ]


@pytest.fixture
def run(tmp_path):
    """`npusim run` on a script, beside worker.py. That issues two tasks, and races between lines 4 and 7."""

    def run(source, *options, python=sys.executable, **settings):
        (tmp_path / "worker.py").write_text(WORKER)
        (tmp_path / "job.py").write_text(PRELUDE + source)
        command = [python, "-m", "npusim", "run", "--json", "out.json", *options, "job.py"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=tmp_path, **settings)
        assert (tmp_path / "out.json").exists(), done.stderr
        return Result(
            done.returncode, done.stdout, done.stderr, json.loads((tmp_path / "out.json").read_text())
        )

    return run
