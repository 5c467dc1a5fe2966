"""The exploring scheduler: whatever the host can observe of the device's progress is a choice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from npurt import Place, Runtime, Task, sites
from npusim.exploring.choices import FREE, HOST, HOST_TASK, POLL, WAKE
from npusim.exploring.dependence import earliest_end
from npusim.exploring.placement import PlacementWatch
from npusim.exploring.races import PATIENCE, RaceOrdering

if TYPE_CHECKING:
    from npusim.exploring.steering import Steering

# A task may end this much later than the profile says, as when another process has the device. So a short
# sleep races with the device, while a generous time-out does not fire.
LATENESS_NS = 100_000_000
# A loop may poll a new task each time, and must end too.
_FALSE_POLLS_OF_A_LINE = 256
# Blocks that never came free would take as much real memory as the device has.
_ALLOCATOR_POLLS = 64
# Counted for each task, beside the kinds of choice: the rows of false polls that it has been in.
_ROWS = -1


class Exploring(RaceOrdering):
    def __init__(self, runtime: Runtime, steering: Steering) -> None:
        super().__init__(runtime, steering)
        self.placement: PlacementWatch | None = None
        # Whether work was completed only to let a block come free.
        self.hurried = False
        self._asked: dict[tuple[int, Task], int] = {}
        self._false_at: dict[Place, int] = {}
        self._row = _Row(0)
        self._host_choices = 0

    def has_submitted(self, task: Task) -> bool:
        """A direct call may overtake whatever the host has not drained. If that matters, it is a race."""
        return False

    def poll(self, task: Task) -> bool:
        if task.done:
            self._note_unforeseen_end()
        elif self._is_overdue(task) or self._choose_answer(task):
            self.force(task)
            self._row = _Row(self.runtime.executor.last_id)
        self.meet_failures()
        return task.done

    def _choose_answer(self, task: Task) -> bool:
        if self._row.last_id != self.runtime.executor.last_id:
            self._row = _Row(self.runtime.executor.last_id)
        row, place = self._row, sites.place(sites.here())
        repeats, of_the_line = row.polls[task, place], self._false_at.pop(place, 0)
        if repeats >= (1 if row.is_crowded else PATIENCE):
            # A loop that only waits. After how many turns it ends is no choice of its own.
            self.chooser.close(row.repeats)
            return True
        if not repeats and (self._count(_ROWS, task) >= PATIENCE or of_the_line >= _FALSE_POLLS_OF_A_LINE):
            self.steering.cuts.add(f"the query() at {place} was made true, so that its loop would end")
            return True
        if self.choose(POLL, task.id, self._count(POLL, task), (HOST, task.stream)):
            if self._explains:
                self.chooser.describe(f"query() at {place} answers True")
            return True
        row.polls[task, place] += 1
        self._false_at[place] = of_the_line + (not repeats)
        if repeats:
            row.repeats.append(len(self.chooser.made) - 1)
        return False

    def peek(self, task: Task) -> bool:
        if task.done:
            return True
        if self.placement is None:
            self.placement = PlacementWatch(self.runtime)
        asked = self._count(FREE, task)
        if asked >= _ALLOCATOR_POLLS:
            self.hurried = True
        elif not self.choose(FREE, task.id, asked, (HOST, task.stream)):
            return False
        elif self._explains:
            self.chooser.describe(
                f"a block that {task.stream} used is free again at {sites.place(sites.here())}"
            )
        self.force(task)
        return True

    def shuffle(self, host_tasks: list[Any]) -> None:
        self._row.is_crowded |= len(host_tasks) > 1
        order = []
        while len(host_tasks) > 1:
            self._host_choices += 1
            taken = self.choose(HOST_TASK, self._host_choices, 0, host_tasks)
            if taken and self._explains:
                self.chooser.describe(f"host task {host_tasks[taken].name} steps before {host_tasks[0].name}")
            order.append(host_tasks.pop(taken))
        host_tasks += reversed(order)

    def has_ended(self, task: Task) -> bool:
        runtime = self.runtime
        if task.done and task.end <= runtime.host.now:
            self._note_unforeseen_end()
            return True
        if earliest_end(task) > runtime.host.next_deadline():
            return False
        asked = self._count(WAKE, task)
        if asked >= PATIENCE:
            self._cut_wait()
        elif not self._is_overdue(task):
            if not self.choose(WAKE, task.id, asked, (HOST, task.stream)):
                return False
            if self._explains:
                self.chooser.describe(f"the wait for {task.stream} ends while other host tasks are busy")
        self.force(task)
        self.meet_failures()
        runtime.host.now = max(runtime.host.now, task.end)
        return True

    def first_end(self, tasks: Sequence[Task], limit: float) -> float:
        ends = {task: earliest_end(task) for task in tasks}
        due = sorted((task for task in ends if ends[task] <= limit), key=lambda task: (ends[task], task.id))
        if not due:
            return limit
        actors: list[object] = [task.stream for task in due]
        asked = self._count(WAKE, due[0])
        if limit < inf and limit < ends[due[0]] + LATENESS_NS and not any(task.done for task in due):
            if asked < PATIENCE:
                actors.append(HOST)
            else:
                self._cut_wait()
        taken = self.choose(WAKE, due[0].id, asked, actors) if len(actors) > 1 else 0
        if taken and self._explains:
            first = "a deadline passes" if taken == len(due) else f"the wait for {due[taken].stream} ends"
            self.chooser.describe(f"{first} before the wait for {due[0].stream} ends")
        if taken == len(due):
            return limit
        self.force_all([due[taken]])
        return min(limit, due[taken].end)

    def _count(self, kind: int, task: Task) -> int:
        """How often this has been asked of the task before."""
        asked = self._asked.get((kind, task), 0)
        self._asked[kind, task] = asked + 1
        return asked

    def _is_overdue(self, task: Task) -> bool:
        late = self.runtime.host.now - LATENESS_NS
        return task.issued < late and earliest_end(task) < late

    def _cut_wait(self) -> None:
        self.steering.cuts.add(f"a wait for the device was passed over {PATIENCE} times, and then ended")

    def _note_unforeseen_end(self) -> None:
        if self.hurried:
            self.steering.cuts.add("work that the host polls was completed early, to let a block come free")


class _Row:
    """False polls with nothing issued between them."""

    def __init__(self, last_id: int) -> None:
        self.last_id = last_id
        self.polls: Counter[tuple[Task, Place]] = Counter()
        # The choices made for polls that only repeat an earlier one.
        self.repeats: list[int] = []
        # Each further turn of a loop would multiply the orders of the host tasks that run beside it.
        self.is_crowded = False
