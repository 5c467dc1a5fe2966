"""Running plans in a fork, so that whatever a run does to its process, the caller lives to tell."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import mmap
import os
import pickle
import re
import select
import signal
import struct
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple, NoReturn

import cloudpickle

import npusim
from npusim._runner.program import Program
from npusim.exploring import tokens
from npusim.exploring.choices import Choice, Plan
from npusim.exploring.leftovers import Imports, Leftovers
from npusim.exploring.results import Outcome
from npusim.exploring.running import Output, Runner, Subject
from npusim.exploring.steering import Run, outcome_key

_TICK_SECONDS = 0.05
_KEPT_OUTPUT = 1 << 16
# An endless loop that prints would fill the disk before its time is up.
_MOST_OUTPUT = 256 << 20
# What faulthandler prints beside the program's own frames.
_OUR_LINES = re.compile(
    rf'^(  File "({re.escape(os.path.join(npusim.__path__[0], ""))}|<string>|<frozen ).*|Extension modules: .*)\n?',
    re.MULTILINE,
)


class Journal:
    """The start and the choices of the run in progress, in memory that outlives the fork which makes them."""

    _HEAD, _CHOICE = struct.Struct("dq"), struct.Struct("5q")
    _CAPACITY = 1 << 16

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, self._HEAD.size + self._CAPACITY * self._CHOICE.size)
        self.start()

    def start(self) -> None:
        self._started = time.monotonic()
        self._HEAD.pack_into(self._memory, 0, self._started, 0)

    def add(self, choice: Choice) -> None:
        if choice.number < self._CAPACITY:
            self._CHOICE.pack_into(self._memory, self._HEAD.size + choice.number * self._CHOICE.size, *choice)
            self._HEAD.pack_into(self._memory, 0, self._started, choice.number + 1)

    @property
    def seconds(self) -> float:
        return time.monotonic() - float(self._HEAD.unpack_from(self._memory)[0])

    def choices(self) -> list[Choice]:
        end = self._HEAD.size + self._HEAD.unpack_from(self._memory)[1] * self._CHOICE.size
        return [Choice(*fields) for fields in self._CHOICE.iter_unpack(self._memory[self._HEAD.size : end])]


class Harvest(NamedTuple):
    """The pickled runs of the first few plans, at least one, and the libraries that the last imported."""

    runs: list[bytes]
    imports: Imports | None


class Forker:
    """`output` has taken the place of standard output. If `lifeline` becomes readable, the process exits."""

    def __init__(self, subject: Subject, output: Output, timeout: float | None, lifeline: int) -> None:
        self._subject = subject
        self._output = output
        self._timeout = timeout
        self._lifeline = lifeline
        self._errors = Output()
        self._journal = Journal()

    def run(self, plans: Sequence[Plan]) -> Harvest:
        """The fork stops early if it dies or imports a library, which the caller may then import for good."""
        with tempfile.TemporaryFile() as results:
            death = self._fork(plans, results)
            results.seek(0)
            records = list(_read_records(results))
        runs = [run for run, _ in records]
        if death is not None and len(runs) < len(plans):
            runs.append(pickle.dumps(self._unfinished_run(plans[len(runs)], death)))
        self._output.take(0)
        self._errors.take(0)
        return Harvest(runs, records[-1][1] if records else None)

    def _fork(self, plans: Sequence[Plan], results: IO[bytes]) -> Outcome | None:
        """Return how the fork died, unless it stopped by itself."""
        self._journal.start()
        done, says_done = os.pipe()
        gc.freeze()  # A collection in the fork would copy every page that holds an object.
        child = os.fork()
        if not child:
            self._serve(plans, results, says_done)
        os.close(says_done)
        try:
            os.setpgid(child, child)  # So that the processes which the program starts end with it.
            return self._await(child, done)
        finally:
            os.close(done)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)

    def _await(self, child: int, done: int) -> Outcome | None:
        while True:
            # The program's own children inherit the pipe, so its closing alone cannot be waited for.
            if self._lifeline in select.select([done, self._lifeline], [], [], _TICK_SECONDS)[0]:
                sys.exit()
            ended, status = os.waitpid(child, os.WNOHANG)
            if select.select([done], [], [], 0)[0] and os.read(done, 1):
                return None
            if ended:
                return _crash(os.waitstatus_to_exitcode(status))
            if self._timeout is not None and self._journal.seconds > self._timeout:
                return _stopped(f"times out after {self._timeout:g} s")
            if self._output.file.tell() + self._errors.file.tell() > _MOST_OUTPUT:
                return _stopped(f"is stopped after printing {_MOST_OUTPUT >> 20} MiB")

    def _serve(self, plans: Sequence[Plan], results: IO[bytes], says_done: int) -> NoReturn:
        """This is all that the fork does."""
        try:
            os.dup2(self._errors.file.fileno(), 2)
            faulthandler.enable(all_threads=False)
            runner, process = Runner(self._subject, self._output), os.getpid()
            leftovers = Leftovers(undo=isinstance(self._subject.program, Program))
            for plan in plans:
                self._journal.start()
                run = runner.run(plan, self._journal.add)
                if os.getpid() != process:  # The program forked, and this is its child.
                    os._exit(run.outcome.status if run.outcome else 0)
                errors = self._errors.take(_KEPT_OUTPUT)
                if run.outcome is not None and run.outcome.status and not run.outcome.details:
                    run.outcome.details = errors
                imports = leftovers.collect()
                pickle.dump((_pickled(run), imports), results)
                results.flush()
                if imports is not None:
                    break
            os.write(says_done, b".")
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(1)

    def _unfinished_run(self, plan: Plan, outcome: Outcome) -> Run:
        """What is known of a run whose fork died. Its choices still lead to other schedules."""
        choices = self._journal.choices()
        outcome.token = tokens.encode(plan, choices, tokens.NO_FINGERPRINT)
        outcome.details = self._errors.take(_KEPT_OUTPUT)
        if outcome.ending == "crashed":
            outcome.details = _OUR_LINES.sub("", outcome.details).strip()
            outcome.stdout = self._output.take()
            return Run(outcome_key(outcome), outcome, choices)
        # How much it had printed depends on the machine's speed, so that is no part of the outcome.
        outcome.details = self._output.take(_KEPT_OUTPUT) + outcome.details
        return Run(outcome_key(outcome), outcome, choices, cuts=["a run timed out"])


def _stopped(reason: str) -> Outcome:
    return Outcome("timed out", status=-signal.SIGKILL, error=reason)


def _crash(status: int) -> Outcome:
    if status >= 0:
        return Outcome("crashed", status=status, error=f"ends its process abruptly, with status {status}")
    return Outcome("crashed", status=status, error=f"crashes: {signal.strsignal(-status)}")


def _pickled(run: Run) -> bytes:
    if run.outcome is None:
        return pickle.dumps(run)
    try:
        return bytes(cloudpickle.dumps(run))
    except Exception:  # Pickling runs the value's own code, which may raise anything.
        return pickle.dumps(run._replace(outcome=replace(run.outcome, value=repr(run.outcome.value))))


def _read_records(file: IO[bytes]) -> Iterator[tuple[bytes, Imports | None]]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The last may have been cut short.
        while True:
            yield pickle.load(file)
