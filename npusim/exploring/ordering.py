"""Running tasks, with a choice wherever two of them, or one and the host, conflict.

Note [Choices on demand]
A task runs only when the host needs it, so whatever is issued later follows it in every execution. The
accesses that could go either way are therefore all known when it runs: the unfinished tasks that conflict
with it and do not depend on it. Each is a choice. One that goes first is run in the same way, and one that
goes second is held back, with all that depends on it, until the task has run. Every way of ordering the
conflicts is reached by exactly one sequence of choices, and independent tasks give no choice at all. That is
partial-order reduction with no sleep sets, so a subtree can be searched without knowing of any other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from npurt import NOT_YET, Lazy, Runtime, Span, Stream, Task, sites
from npusim.exploring import dependence
from npusim.exploring.choices import HOST_ACTOR, Choices, Kind
from npusim.exploring.conflicts import Conflicts
from npusim.exploring.gates import ClosedGates
from npusim.exploring.reads import ReadLog

# How often the host may find one task unfinished. After that it runs, so that a loop which waits for it ends.
MOST_DELAYS = 16


class ConflictOrder:
    """See Note [Choices on demand].

    Conflicts nest too deeply for recursion. So a method that needs another task to be finished first yields
    that task, and `_complete` finishes it before the method goes on.
    """

    def __init__(
        self, runtime: Runtime, lazy: Lazy, choices: Choices, conflicts: Conflicts, gates: ClosedGates
    ) -> None:
        self.read_log = ReadLog()
        self._runtime = runtime
        self._lazy = lazy
        self._choices = choices
        self._conflicts = conflicts
        self._gates = gates
        self._explains = choices.spec.explain
        self._logs_reads = choices.spec.explain and runtime.data
        # For each stream, the id from which its tasks must wait for the access that is being ordered.
        self._held_from: dict[Stream, int] = {}
        self._prerequisites: dict[Task, dict[Stream, int]] = {}
        self._times_overtaken: Counter[Task] = Counter()
        # How many of the host's accesses and waits have had tasks to be ordered against.
        self._host_steps = 0

    def finish(self, task: Task) -> None:
        """Run a task, with what it depends on and what is chosen to go before it."""
        self._complete(self._finish(task))

    def order_host_access(self, span: Span, write: bool) -> None:
        """Choose which of the tasks that race with an access of the host go before it."""
        unordered = dependence.unordered(self._runtime, None)
        if write:
            racing = dependence.conflicting(unordered, reads=(), writes=[span])
        else:
            racing = dependence.conflicting(unordered, reads=[span], writes=())
        if not racing:
            return
        self._conflicts.has_raced = True
        if self._explains:
            for task in racing:
                self._conflicts.of.setdefault(task, [])  # Only a task with an entry has its reads logged.
        name = "the host's write" if write else "the host's read"
        self._complete(self._order_against_host(racing, Kind.RACE, name))
        if self._logs_reads and not write:
            self.read_log.add((self._choices.simulation, HOST_ACTOR, self._host_steps), sites.here(), [span])

    def order_failures(self) -> None:
        """The host is about to hear of any failed task. Choose which of those that will fail have run by now."""
        conflicts = self._conflicts
        if conflicts.failing:
            conflicts.failing = [task for task in conflicts.failing if not task.done]
            self._complete(self._order_against_host(conflicts.failing, Kind.EFFECT, "a wait or query"))

    def _complete(self, first: Iterator[Task]) -> None:
        stack = [first]
        try:
            while stack:
                needed = next(stack[-1], None)
                if needed is None:
                    stack.pop()
                else:
                    stack.append(self._finish(needed))
        finally:
            self._held_from = {}

    def _finish(self, goal: Task) -> Iterator[Task]:
        while not goal.done:
            # Once the goal has left the task queue, its stream is run from the front.
            task = goal if goal.submitted == NOT_YET else goal.stream.pending[0]
            needed = self._lazy.needed_first(task, goal)
            if needed is not None:
                yield needed
                continue
            if task in self._conflicts.of:
                yield from self._order_against_tasks(task)
            self._lazy.run(task)

    def _order_against_tasks(self, task: Task) -> Iterator[Task]:
        """Yield those of a ready task's conflicts that are chosen to go before it."""
        held_before = self._held_from
        self._held_from = {**held_before, task.stream: task.id}
        for other in self._conflicts.of.pop(task):
            if not self._can_go_first(other):
                continue
            if self._choose_first(task, other) is other:
                yield other
            else:
                self._held_from[other.stream] = other.id
        self._held_from = held_before
        self._prerequisites.pop(task, None)
        if self._logs_reads:
            reads, _ = dependence.spans_of(task)
            self.read_log.add((self._choices.simulation, task.id), task.site, reads)

    def _choose_first(self, task: Task, other: Task) -> Task:
        earlier, later = (task, other) if task.id < other.id else (other, task)
        kind = self._conflicts.kind(task, other)
        race_site = later.site if kind == Kind.RACE else None
        if not self._choices.choose(kind, (earlier.id, later.id), (earlier.stream, later.stream), race_site):
            return earlier
        if self._explains:
            text = f"{_in_words(later)} comes before {_in_words(earlier)}"
            self._choices.describe(text, earlier.site, later.site)
        return later

    def _order_against_host(self, tasks: Sequence[Task], kind: Kind, name: str) -> Iterator[Task]:
        """Yield those of the tasks that are chosen to go before the host's step, which `name` describes."""
        self._host_steps += 1
        site = sites.here()
        race_site = site if kind == Kind.RACE else None
        for task in tasks:
            if self._gates.block_awaited(task) or not self._can_go_first(task):
                continue
            # No task has the id 0, so this is not the name of a choice between two tasks.
            choice_name = (task.id, 0, self._host_steps)
            if self._times_overtaken[task] >= MOST_DELAYS:
                self._choices.limits.add(
                    f"the host overtook one task {MOST_DELAYS} times, after which that task was made to run"
                )
                yield task
            elif self._choices.choose(kind, choice_name, (task.stream, HOST_ACTOR), race_site):
                self._held_from[task.stream] = task.id
                self._times_overtaken[task] += 1
                if self._explains:
                    text = f"{name} at {sites.place(site)} comes before {_in_words(task)}"
                    self._choices.describe(text, task.site, site)
            else:
                yield task

    def _can_go_first(self, task: Task) -> bool:
        """Whether the task is unfinished, and could run without any that is held back."""
        if task.done or self._is_held(task.stream, task.id):
            return False
        if task not in self._prerequisites:
            self._prerequisites[task] = dependence.prerequisites(task)
        needed = self._prerequisites[task]
        for stream, last_id in needed.items():
            if self._is_held(stream, last_id):
                return False
        for stream, last_id in needed.items():
            stalled = stream.queue.stalled
            if stalled and stalled[0].id <= last_id:
                self._choices.limits.add("a racing task was not moved, since it waited behind a full stream")
                return False
        if self._gates.block(task):
            self._choices.limits.add("a racing task was not moved, since it waited at a closed gate")
            return False
        return True

    def _is_held(self, stream: Stream, task_id: int) -> bool:
        return stream in self._held_from and task_id >= self._held_from[stream]


def _in_words(task: Task) -> str:
    return f"{task.op.name} at {sites.place(task.site)} on {task.stream}"
