"""A process that imports a program's libraries once, and runs its schedules in forks of itself.

The program never runs in this process, so a crash or a time-out costs one fork and no import. Requests come
pickled on standard input, and answers go back on what was standard output.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import sys
from collections.abc import Sequence

from npurt import Options
from npusim._runner.program import Program
from npusim.exploring.choices import Plan
from npusim.exploring.forks import Forker
from npusim.exploring.running import Output, Subject
from npusim.exploring.steering import prepare_process
from npusim.exploring.workers import Job

# A sandbox on a worker that is not ours may never be told that the search is over.
_IDLE_SECONDS = 120


class Sandbox:
    def __init__(self, job: Job, requests: int) -> None:
        self._output = Output()
        self._output.attach()
        sys.path[:] = job.path
        os.chdir(job.folder)
        prepare_process(job.spelling)
        subject: Subject = pickle.loads(job.subject)
        Options.checked(**subject.defaults)  # So that the profile is read here, and not in each fork.
        self._output.take()
        # No request comes while one is served, so if there is something to read, the asker has gone.
        self._forker = Forker(subject, self._output, job.timeout, lifeline=requests)
        self._is_script = isinstance(subject.program, Program)
        self._script_repeats: bool | None = None

    def run(self, plans: Sequence[Plan]) -> list[bytes]:
        """Each plan's run, pickled."""
        runs: list[bytes] = []
        while len(runs) < len(plans):
            rest = plans[len(runs) :]
            runs += self._run_some(rest if len(rest) > 1 and self._may_share_a_fork(rest[0]) else rest[:1])
        return runs

    def _run_some(self, plans: Sequence[Plan]) -> list[bytes]:
        runs, imports = self._forker.run(plans)
        if imports is not None:
            imports.repeat()
        # A library that prints as it is imported has done so in the last run, and would not in later ones.
        return runs[:-1] if self._output.take() else runs

    def _may_share_a_fork(self, plan: Plan) -> bool:
        """A function is written to be called again. A script has to show that it can be."""
        if not self._is_script:
            return True
        if "torch" in sys.modules:  # It keeps too much: operators, defaults, hooks, threads.
            return False
        if self._script_repeats is None:
            runs = self._run_some([plan, plan])
            if len(runs) < 2:
                return False
            self._script_repeats = pickle.loads(runs[0]).key == pickle.loads(runs[1]).key
        return self._script_repeats


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def answer(reply: object) -> None:
        pickle.dump(reply, answers)
        answers.flush()

    with contextlib.suppress(EOFError, BrokenPipeError, SystemExit):
        job = pickle.load(requests)
        try:
            sandbox = Sandbox(job, requests.fileno())
        except Exception as error:
            answer(f"{type(error).__name__}: {error}")
            return
        answer(None)
        while select.select([requests], [], [], _IDLE_SECONDS)[0]:
            answer(sandbox.run(pickle.load(requests)))
    os._exit(0)  # Taking PyTorch apart would take the search's last second.
