"""Running a function or a script under one plan after another, in this process."""

from __future__ import annotations

import inspect
import io
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from threading import RLock
from typing import IO, Any, NamedTuple

import npusim.torch
from npurt import RaceError, Supervisor, TaskError, current_runtime, entered
from npusim._runner.program import Program, exit_status
from npusim._simulation import trio_api
from npusim.exploring import values
from npusim.exploring.choices import Choice, Plan
from npusim.exploring.results import Outcome
from npusim.exploring.steering import OutcomeKey, Run, Steering, generators_kept, no_collection

# The stacks in findings end at a frame whose module sets this.
_STARTS_USER_CODE = True

# Standard output and the supervisor belong to the process, so two threads cannot explore at once.
_one_at_a_time = RLock()


class Subject(NamedTuple):
    """What is explored, and the defaults of its simulations."""

    program: Callable[[], Any] | Program
    defaults: Mapping[str, Any]


class Output:
    """A file that takes the place of standard output, for Python code and native code alike."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    @contextmanager
    def captured(self) -> Iterator[None]:
        with ExitStack() as undo:
            if sys.stdout is not None:
                sys.stdout.flush()
            saved = os.dup(1)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 1)
            undo.callback(setattr, sys, "stdout", sys.stdout)
            self.attach()
            yield

    def attach(self) -> None:
        os.dup2(self.file.fileno(), 1)
        # Unbuffered, so that a crash loses none of it.
        self.stream = sys.stdout = io.TextIOWrapper(
            io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )

    def take(self, most: int = sys.maxsize) -> str:
        """What has been written since the last call, or the `most` bytes at its end."""
        size = self.file.tell()
        if not size:
            return ""
        self.file.seek(max(0, size - most))
        text = self.file.read().decode(errors="replace")
        self.file.seek(0)
        self.file.truncate()
        return text


class Runner:
    """Runs a subject while `output` is captured. It gives each outcome in full only once."""

    def __init__(self, subject: Subject, output: Output) -> None:
        self.subject = subject
        self.output = output
        self._known: set[OutcomeKey] = set()
        with Supervisor() as probe:
            # Whether the caller is inside a simulation, which would take the program's calls.
            self._is_nested = current_runtime() is not probe.default_runtime()
        program = subject.program
        self._call: Callable[[], Any] = program.execute if isinstance(program, Program) else program

    def run(self, plan: Plan, on_choice: Callable[[Choice], None] | None = None) -> Run:
        with no_collection():
            steering = Steering(plan, on_choice)
            # In a context of its own, as the current stream would keep the simulation alive.
            run = steering.conclude(copy_context().run(self.steer, steering), self._known)
            # The collector must not start before the simulation is garbage, or it would age it and look again.
            del steering
        self._known.add(run.key)
        return run

    def steer(self, steering: Steering) -> Outcome:
        outcome = Outcome()
        with (
            steering.repeatably(),
            Supervisor(forced_schedule=steering.schedule_for, **self.subject.defaults) as supervisor,
        ):
            if self._is_nested:
                with entered(supervisor.default_runtime()):
                    self._execute(outcome, supervisor, steering)
            else:
                self._execute(outcome, supervisor, steering)
        if sys.stdout is not self.output.stream or sys.stdout.closed:
            with suppress(ValueError):
                sys.stdout.flush()
            self.output.attach()
        outcome.stdout = self.output.take()
        return outcome

    def _execute(self, outcome: Outcome, supervisor: Supervisor, steering: Steering) -> None:
        try:
            outcome.value = _awaited(self._call())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            note_error(outcome, error)
        for runtime in supervisor.runtimes:
            try:
                runtime.waits.finish()
            except (RaceError, TaskError) as error:
                if not outcome.status:
                    note_error(outcome, error)
        steering.end_program()
        outcome.findings = steering.findings()
        try:
            outcome.value = values.detach(outcome.value)
        except TaskError as error:
            note_error(outcome, error)


def _awaited(value: Any) -> Any:
    return trio_api.run(lambda: value) if inspect.iscoroutine(value) else value


def note_error(outcome: Outcome, error: BaseException) -> None:
    outcome.value, outcome.status = None, exit_status(error)
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        outcome.status &= 0xFF
        return
    error = trio_api.sole_error(error)
    outcome.ending = "raised"
    message = "; ".join(map(repr, error.exceptions)) if isinstance(error, BaseExceptionGroup) else str(error)
    outcome.error = values.without_addresses(f"{type(error).__name__}: {message}".removesuffix(": "))
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("npusim", "npurt", "runpy", "trio")
    ]
    npusim.torch.explain(error)
    notes = (f"{note}\n" for note in getattr(error, "__notes__", ()))
    outcome.details = "".join([*traceback.StackSummary.extract(iter(frames)).format(), *notes])


@contextmanager
def in_this_process(subject: Subject) -> Iterator[Runner]:
    output = Output()
    with output.file, _one_at_a_time, output.captured(), generators_kept():
        yield Runner(subject, output)
