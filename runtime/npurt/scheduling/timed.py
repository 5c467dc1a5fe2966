"""The default schedule, whose times are the profile's."""

from __future__ import annotations

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf

from npurt.core.host import Hosts
from npurt.core.tasks import NOT_YET, Gate, Task
from npurt.scheduling.executor import Executor
from npurt.scheduling.schedule import Schedule

# Nothing can tell that a task ran late until the host looks, so due tasks are run in batches. This much
# simulated time makes a batch, which bounds the memory that they hold meanwhile.
_BATCH_NS = 200_000


class Timed(Schedule):
    """Tasks run when the profile says. An engine serves them in the order in which they became ready."""

    def __init__(self, executor: Executor, hosts: Hosts, seed: int) -> None:
        super().__init__(executor, hosts, seed)
        # Each stream's first task: at the time when it may start or, once it has begun, when it ends.
        # The task's id settles ties.
        self._heap: list[tuple[int, int, Task]] = []
        self._behind_gates: dict[Gate, list[Task]] = {}
        self._next_batch = _BATCH_NS

    def reached_head(self, task: Task) -> None:
        time = task.stream.free_at
        if task.submitted > time:
            time = task.submitted
        heappush(self._heap, (time, task.id, task))

    def gate_opened(self, gate: Gate) -> None:
        for task in self._behind_gates.pop(gate, ()):
            time = max(gate.end, task.submitted, task.stream.free_at)
            heappush(self._heap, (time, task.id, task))

    def issued(self, task: Task) -> None:
        if task.issued >= self._next_batch:
            self._next_batch = task.issued + _BATCH_NS
            self._run(task.issued)

    def catch_up(self) -> None:
        self._run(self.hosts.this_thread.host.now)

    def run_due_tasks(self) -> None:
        if self.executor.running is None:
            self.catch_up()

    def force(self, task: Task) -> None:
        if not task.done:
            self._run(inf, (task,))
        if not task.done:
            raise self.executor.nothing_can_run(task)

    def poll(self, task: Task) -> bool:
        """Each false answer in a row costs twice the time of the last, so that a long wait takes few polls."""
        if self.peek(task):
            return True
        repeats = self.count_false_poll(task).in_a_row - 1
        if not repeats:
            return False
        if not self._heap:
            raise self.executor.nothing_can_run(task)
        host = self.host
        cost = task.stream.device.profile.timing.query
        later = min(host.now + (max(cost, 1) << min(repeats, 60)), self._next_time())
        deadline = host.next_deadline()
        # A deadline that had passed before this poll is one that the loop gives trio no chance to meet.
        if deadline > host.now - cost:
            later = min(later, deadline)
        host.now = max(host.now, int(later))
        return False

    def first_end(self, tasks: Sequence[Task], limit: float) -> float:
        if not any(task.done for task in tasks):
            self._run(limit, tasks)
        end = min([limit, *(task.end for task in tasks if task.done)])
        if end == inf:
            raise self.executor.nothing_can_run(tasks[0])
        # Other tasks may end at that same instant.
        self._run(end)
        return end

    def _next_time(self) -> float:
        if not self._heap:
            return inf
        time, _, _ = self._heap[0]
        return time

    def _put_off(self, task: Task, gate: Gate, time: int) -> bool:
        """Only its gate can hold back the first task of a stream. Returns whether it does."""
        if task.obstacle() is not None:
            self._behind_gates.setdefault(gate, []).append(task)
            return True
        if gate.end > time:
            heappush(self._heap, (gate.end, task.id, task))
            return True
        return False

    def _run(self, limit: float, targets: Sequence[Task] = ()) -> None:
        """Take the steps that are due by `limit`, in order of time, and stop early once any target is done."""
        heap = self._heap
        executor = self.executor
        while heap and heap[0][0] <= limit:
            time, _, task = heappop(heap)
            if task.end == NOT_YET:
                if task.gate is not None and self._put_off(task, task.gate, time):
                    continue
                executor.begin(task, time)
                if task.end > limit or (heap and heap[0][0] <= task.end):
                    heappush(heap, (task.end, task.id, task))
                    continue
            if self._behind_gates:
                self.gate_opened(task)
            executor.complete(task)
            if task in targets:
                break
