"""The part of the exploring scheduler that orders racing accesses.

Note [Choices on demand]
A task runs only when the host needs it, so whatever is issued later follows it in every execution. The
accesses that could go either way are therefore all known when it runs: the unfinished tasks that conflict
with it and do not depend on it. Each is a choice. One that goes first is run in the same way, and one that
goes second is held back, with all that depends on it, until the task has run. Every way of ordering the
conflicts is reached by exactly one sequence of choices, and independent tasks give no choice at all. That is
partial-order reduction with no sleep sets, so a subtree can be searched without knowing of any other.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from threading import get_ident
from typing import TYPE_CHECKING

from npurt import NOT_YET, Instrument, Lazy, Runtime, Site, Span, Stream, Task, sites
from npusim.exploring import dependence, effects
from npusim.exploring.choices import EFFECT, HOST, ORDER, UNSEEN, Event

if TYPE_CHECKING:
    from npusim.exploring.steering import Steering

# How often in a row the host may find one task unfinished. A loop that waits for the task must end.
PATIENCE = 16


class RaceOrdering(Lazy, Instrument):
    """Lazy, and asks the chooser wherever the order of two accesses matters. See Note [Choices on demand]."""

    def __init__(self, runtime: Runtime, steering: Steering) -> None:
        super().__init__(runtime.executor, runtime.host, 0)
        runtime.instruments.add(self)
        self.runtime = runtime
        self.steering = steering
        self.chooser = steering.chooser
        self.has_raced = False
        self.has_run_ahead = False
        self._simulation = len(steering.schedulers)
        self._checker = runtime.checker
        # The task being issued, if the checker has found that it conflicts with another.
        self._conflicted: Task | None = None
        self._explains = self.chooser.plan.explain
        self._fatal_labels = self.chooser.plan.fatal
        self._fatal: list[Task] = []
        self._acting_on_python: set[Task] = set()
        self._rivals: dict[Task, list[Task]] = {}
        self._needs: dict[Task, dict[Stream, int]] = {}
        # For each stream, the id from which its tasks must wait for the access that is being ordered.
        self._held: dict[Stream, int] = {}
        self._overtaken: dict[Task, int] = {}
        self._host_races = 0
        self._uploads_at_once: int | None = None
        self._kernels_at_once: int | None = None
        self._thread = steering.thread

    def choose(
        self, kind: int, first: int, second: int, actors: Sequence[Hashable], later: Site | None = None
    ) -> int:
        """`first` and `second` tell the choice from the others of its kind, in any run of the program."""
        return self.chooser.choose(kind, hash((self._simulation, kind, first, second)), actors, later)

    def issued(self, task: Task) -> None:
        if self._conflicted is not None:
            self._find_rivals()
        if self._fatal_labels and not task.done:
            self._oppose_failures(task)
        if get_ident() != self._thread:
            self.steering.note_other_thread()
        if task.command is not None and effects.acts_on_python(task):
            self._oppose_python(task)
        if self._checker.checksums.watched:
            if self._uploads_at_once is None:
                self._uploads_at_once = self.choose(UNSEEN, 0, 0, (HOST, task.stream))
                if self._uploads_at_once and self._explains:
                    self.chooser.describe("every read of pinned memory that numpy can reach runs at once")
            if self._uploads_at_once and self._reads_exposed_memory(task):
                self.force(task)

    def _reads_exposed_memory(self, task: Task) -> bool:
        reads, _ = dependence.spans_of(task)
        return any(self._checker.is_exposed(span.allocation) for span in reads)

    def force(self, task: Task) -> None:
        if self._conflicted is not None:
            self._find_rivals()
        if self._rivals:
            self._drive(self._finish(task))
        else:
            super().force(task)

    def force_all(self, tasks: Sequence[Task]) -> None:
        # By stream, since the ids of the last tasks depend on when Python freed some tensors.
        for task in sorted(tasks, key=lambda task: task.stream.handle):
            self.force(task)
        self.meet_failures()

    def meet_failures(self) -> None:
        """The host is about to hear of a failed task, if one has run."""
        if self._fatal:
            self._fatal = [task for task in self._fatal if not task.done]
            self._drive(self._race_host(self._fatal, EFFECT, "a wait or query"))

    def host_touches(self, span: Span, write: bool) -> None:
        if not self._checker.host_may_race(self.host, span.allocation, write):
            return
        spans = ((), (span,)) if write else ((span,), ())
        rivals = dependence.conflicting(dependence.unordered(self.runtime, None), *spans)
        if rivals:
            self.has_raced = True
            for rival in rivals if self._explains else ():
                self._rivals.setdefault(rival, [])  # So that what it reads is noted.
            self._drive(self._race_host(rivals, ORDER, f"the host's {'write' if write else 'read'}"))
            if self._explains and self.runtime.data and not write:
                self.steering.note_read((self._simulation, 0, self._host_races), sites.here(), (span,))

    def conflict_met(self, task: Task) -> None:
        self._conflicted = task

    def ran_ahead(self, task: Task) -> None:
        self.has_run_ahead = True

    def task_failed(self, task: Task) -> None:
        self.steering.failed.add(dependence.label(task))

    def _find_rivals(self) -> None:
        """The checker has seen every conflict, so only a task that it has objected to needs this search."""
        task, self._conflicted = self._conflicted, None
        if task is not None and task is task.stream.last:
            self.has_raced = True
            others = dependence.unordered(self.runtime, task.stream)
            self._oppose(task, dependence.conflicting(others, *dependence.spans_of(task)))

    def _oppose_failures(self, task: Task) -> None:
        """A failure stops its device, so it conflicts with whatever could be seen afterwards."""
        others = dependence.unordered(self.runtime, task.stream)
        others = [other for other in others if other.stream.device is task.stream.device]
        has_action = task.command is not None and task.command.action is not None
        if has_action and dependence.label(task) in self._fatal_labels:
            self._oppose(
                task, [each for each in others if each in self._fatal or dependence.outlives_failure(each)]
            )
            self._fatal.append(task)
        elif dependence.outlives_failure(task):
            self._oppose(task, [other for other in others if other in self._fatal])

    def _oppose_python(self, task: Task) -> None:
        """Such kernels conflict with each other. No hook sees the host's own code, so there is one choice for it."""
        others = dependence.unordered(self.runtime, task.stream)
        self._oppose(task, [other for other in others if other in self._acting_on_python])
        self._acting_on_python.add(task)
        if self._kernels_at_once is None:
            self._kernels_at_once = self.choose(EFFECT, 0, 0, (HOST, task.stream))
            if self._kernels_at_once and self._explains:
                self.chooser.describe("every kernel that prints or changes Python objects runs at once")
        if self._kernels_at_once:
            self.force(task)

    def _oppose(self, task: Task, rivals: list[Task]) -> None:
        for rival in rivals:
            self._rivals.setdefault(task, []).append(rival)
            self._rivals.setdefault(rival, []).append(task)

    def _drive(self, first: Iterator[Task]) -> None:
        """Finish each task that a step yields before the step goes on. Races nest too deeply for recursion."""
        steps = [first]
        try:
            while steps:
                needed = next(steps[-1], None)
                if needed is None:
                    steps.pop()
                else:
                    steps.append(self._finish(needed))
        finally:
            self._held = {}

    def _finish(self, goal: Task) -> Iterator[Task]:
        while not goal.done:
            # Once the goal has left the task queue, its stream is run from the front.
            task = goal.stream.pending[0] if goal.submitted != NOT_YET else goal
            needed = self.needed_first(task, goal)
            if needed is not None:
                yield needed
                continue
            if task in self._rivals:
                yield from self._race(task)
            self.run(task)

    def _race(self, task: Task) -> Iterator[Task]:
        outer = self._held
        self._held = held = {**outer, task.stream: task.id}
        for rival in self._rivals.pop(task):
            if not self._may_run(rival):
                continue
            earlier, later = (rival, task) if rival.id < task.id else (task, rival)
            kind = ORDER if self._is_race(task, rival) else EFFECT
            site = later.site if kind == ORDER else None
            is_reversed = self.choose(kind, earlier.id, later.id, (earlier.stream, later.stream), site)
            if is_reversed and self._explains:
                self._describe_reversal(Event.of(earlier), Event.of(later))
            if (rival is earlier) != is_reversed:
                yield rival
            else:
                held[rival.stream] = rival.id
        self._held = outer
        self._needs.pop(task, None)
        if self._explains and self.runtime.data:
            reads, _ = dependence.spans_of(task)
            self.steering.note_read((self._simulation, task.id, 0), task.site, reads)

    def _is_race(self, task: Task, rival: Task) -> bool:
        if task in self._fatal or rival in self._fatal:
            return False
        if task in self._acting_on_python:
            return bool(dependence.conflicting([rival], *dependence.spans_of(task)))
        return True

    def _race_host(self, rivals: Sequence[Task], kind: int, name: str) -> Iterator[Task]:
        self._host_races += 1
        site = sites.here()
        for rival in rivals:
            if not self._may_run(rival):
                continue
            overtaken = self._overtaken.get(rival, 0)
            if overtaken >= PATIENCE:
                self.steering.cuts.add(
                    f"the host overtook one task {PATIENCE} times, and was not let do so again"
                )
                yield rival
                continue
            # Ids are below 2**40, which keeps these keys apart from those of two tasks.
            key = rival.id, 1 << 40 | self._host_races
            if self.choose(kind, *key, (rival.stream, HOST), site if kind == ORDER else None):
                self._held[rival.stream] = rival.id
                self._overtaken[rival] = overtaken + 1
                if self._explains:
                    self._describe_reversal(Event.of(rival), Event(HOST, name, site))
            else:
                yield rival

    def _may_run(self, task: Task) -> bool:
        """Whether the task is unfinished, and could run without any that is held."""
        held, stream = self._held, task.stream
        if task.id <= stream.done or task.id >= held.get(stream, task.id + 1):
            return False
        needs = self._needs.get(task)
        if needs is None:
            needs = self._needs[task] = dependence.prerequisites(task)
        for each, id in needs.items():
            if id >= held.get(each, id + 1):
                return False
        for each, id in needs.items():
            if each.queue.stalled and each.queue.stalled[0].id <= id:
                self.steering.cuts.add("a racing task stood behind a full stream, and kept its place")
                return False
        return True

    def _describe_reversal(self, earlier: Event, later: Event) -> None:
        self.chooser.describe(f"{later} comes before {earlier}", earlier, later)
