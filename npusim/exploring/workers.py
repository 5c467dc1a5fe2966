"""Spreading a search over an executor. Each of its workers hands plans to a sandbox process of its own.

That is what lets any executor serve: threads do not share the simulator's state, and a crash breaks no pool.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import os
import pickle
import subprocess
import sys
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from npurt import ConfigError, new_lock
from npusim.exploring.choices import Plan
from npusim.exploring.running import Subject
from npusim.exploring.steering import Run, fixed_hashes

# A batch costs a fork, and the progress bar waits for it.
_BATCH_SECONDS = 0.75
_START = "import sys; sys.path[:] = sys.argv[1:]; from npusim.exploring.sandbox import main; main()"


class Job(NamedTuple):
    """All that a sandbox needs. `subject` is pickled, as it may need `path` and torch in order to be loaded."""

    id: str
    subject: bytes
    spelling: str | None
    timeout: float | None
    folder: str
    path: list[str]


class _Connection:
    def __init__(self, job: Job) -> None:
        self.job_id = job.id
        self.is_busy = True
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=fixed_hashes(),
            start_new_session=True,  # Ctrl-C is for the search, which then closes its sandboxes.
        )

    def ask(self, request: object) -> object:
        """Raises EOFError if the sandbox has gone."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise EOFError from error

    def close(self) -> None:
        """The sandbox ends its fork and itself once it sees its input closed."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()


_connections: list[_Connection] = []
_released: set[str] = set()
_lock = new_lock()
os.register_at_fork(after_in_child=_connections.clear)


def run_batch(job: Job, plans: Sequence[Plan]) -> tuple[list[bytes], float]:
    """What an executor's worker runs. Returns the pickled runs, and the seconds that they took."""
    with _lock:
        idle = next((each for each in _connections if each.job_id == job.id and not each.is_busy), None)
        if idle is not None:
            idle.is_busy = True
    if idle is not None:
        with contextlib.suppress(EOFError):  # It was idle for so long that it left.
            return _run_on(idle, plans)
    with _lock:
        if job.id in _released:
            raise RuntimeError("the search is over")
        connection = _Connection(job)
        _connections.append(connection)
    try:
        if refusal := connection.ask(job):
            raise ConfigError(f"a worker could not load the program: {refusal}")
        return _run_on(connection, plans)
    except EOFError:
        raise RuntimeError("a worker's process ended by itself; its standard error may say why") from None


def _run_on(connection: _Connection, plans: Sequence[Plan]) -> tuple[list[bytes], float]:
    start = time.perf_counter()
    runs = connection.ask(plans)
    assert isinstance(runs, list)
    connection.is_busy = False
    return runs, time.perf_counter() - start


def release(job_id: str) -> None:
    """Close this process's sandboxes for a job."""
    with _lock:
        _released.add(job_id)
        closing = [each for each in _connections if each.job_id == job_id]
        _connections[:] = (each for each in _connections if each.job_id != job_id)
    for connection in closing:
        connection.close()


class Dispatcher:
    """An engine for the search. Batch sizes follow the clock, which never shows: runs come back in order."""

    def __init__(self, job: Job, executor: Executor, workers: int) -> None:
        self._job = job
        self._executor = executor
        self._workers = workers
        self._batch = 1

    def __call__(self, queue: deque[Plan]) -> Generator[tuple[Plan, Run], None, None]:
        flying: deque[tuple[list[Plan], Future[tuple[list[bytes], float]]]] = deque()
        try:
            while queue or flying:
                # Twice as many batches as workers, so that none waits for a slower one's turn.
                while queue and len(flying) < 2 * self._workers:
                    size = min(self._batch, -(-len(queue) // (2 * self._workers)))
                    if size < self._batch // 4 and len(flying) >= self._workers:
                        break
                    plans = [queue.popleft() for _ in range(size)]
                    flying.append((plans, self._executor.submit(run_batch, self._job, plans)))
                plans, future = flying.popleft()
                runs, seconds = future.result()
                self._batch = max(1, int(_BATCH_SECONDS * len(plans) / seconds))
                yield from zip(plans, map(pickle.loads, runs), strict=True)
        finally:
            for _, future in flying:
                future.cancel()


@contextlib.contextmanager
def dispatching(
    subject: Subject, spelling: str | None, timeout: float | None, jobs: int | None, executor: Executor | None
) -> Iterator[Dispatcher]:
    """Without an executor, `jobs` local processes. With one, `jobs` is how many workers to keep busy."""
    job = Job(uuid.uuid4().hex, _pickled(subject), spelling, timeout, os.getcwd(), list(sys.path))
    workers = jobs or (1 if executor is None else os.cpu_count() or 1)
    with contextlib.ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(ThreadPoolExecutor(workers))
        else:
            stack.callback(_ask_to_release, executor, job.id, workers)
        stack.callback(release, job.id)
        yield Dispatcher(job, executor, workers)


def _ask_to_release(executor: Executor, job_id: str, workers: int) -> None:
    """No call can be sent to one worker in particular. A sandbox that this misses leaves when it is idle."""
    with contextlib.suppress(RuntimeError):  # The executor has been shut down, and its sandboxes with it.
        for _ in range(workers):
            executor.submit(release, job_id)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops and which findings and suppressions need."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(subject: Subject) -> bytes:
    """A function goes by name if a worker can import its module, and else by value, as pytest's must."""
    module = sys.modules.get(getattr(subject.program, "__module__", ""))
    package = module.__name__.partition(".")[0] if module else "npusim"
    by_value = package not in ("__main__", "npusim") and PathFinder.find_spec(package) is None
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        _Pickler(file).dump(subject)
        return file.getvalue()
    except Exception as error:
        raise ConfigError(f"the function cannot be sent to another process: {error}") from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
