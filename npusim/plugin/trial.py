"""One run of one test, from its setup to its teardown, and the findings that are charged to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from npurt import Finding, RaceError, Runtime, Supervisor, TaskError, is_open
from npusim.exploring.steering import Steering, generators_kept, seed_generators


class Books:
    """What has been reported of a supervisor's simulations, which may serve many tests."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._reported: dict[Runtime, dict[int, int]] = {}
        self._counted: dict[Runtime, int] = {}

    @property
    def runtimes(self) -> list[Runtime]:
        return list(self.supervisor.runtimes)

    def new_problems(self, is_last: bool, with_findings: bool) -> list[str]:
        """Complete the work that is left, and give the error findings and failures that are new.

        Until the test's last phase that orders nothing, so that a teardown can still race with the test.
        """
        problems: list[Finding | TaskError] = []
        for runtime in self.runtimes:
            try:
                runtime.waits.complete_without_order()
                if is_last or has_failed(runtime):
                    runtime.waits.finish()
            except RaceError:
                pass  # It is among the findings.
            except TaskError as failure:
                problems.append(failure)
            reported = self._reported.setdefault(runtime, {})
            for finding in runtime.findings.all():
                new = finding.count - reported.get(id(finding), 0)
                reported[id(finding)] = finding.count
                if with_findings and new and finding.severity == "error" and not finding.suppressed:
                    problems.append(replace(finding, count=new))
        return list(map(str, problems))

    def close_test(self) -> tuple[int, list[str]]:
        """The count of new tasks, and the calls that were refused."""
        tasks, refused = 0, Counter[Any]()
        for runtime in self.runtimes:
            tasks += runtime.executor.last_id - self._counted.get(runtime, 0)
            self._counted[runtime] = runtime.executor.last_id
            refused += runtime.refused
            runtime.refused.clear()
        return tasks, [f"{name} at {place}" for name, place in refused]

    def forget_closed(self) -> None:
        """Let go of the simulations that tests made and left, with their memory."""
        default = self.supervisor.default_runtime()
        for runtime in self.runtimes:
            if runtime is not default and not is_open(runtime):
                self.supervisor.runtimes.remove(runtime)
                self._reported.pop(runtime, None)
                self._counted.pop(runtime, None)


class Trial(Books):
    """A test with simulations of its own, which `steering` drives if it is explored or replayed."""

    def __init__(self, defaults: dict[str, Any], steering: Steering | None) -> None:
        super().__init__(Supervisor(forced_schedule=steering.schedule_for if steering else None, **defaults))
        self.steering = steering
        self._stack = ExitStack()
        self._stack.enter_context(self.supervisor)
        if steering is not None:
            self._stack.enter_context(generators_kept())
            self._stack.enter_context(steering.repeatably())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a fixture that outlives the test. Only the first run sets it up, and all must be alike."""
        self.supervisor.__exit__()
        try:
            yield
        finally:
            self.supervisor.__enter__()
            if self.steering is not None:
                seed_generators()

    def close(self) -> None:
        self._stack.close()


def has_failed(runtime: Runtime) -> bool:
    """A failed device or queue stays so for good."""
    devices = runtime.devices.values()
    return any(device.failure or any(queue.failure for queue in device.queues) for device in devices)
