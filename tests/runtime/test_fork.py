"""A child of `fork` can simulate, whatever the parent's other threads were doing."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, threading, time
import npusim

def log():
    import logging
    time.sleep(0.002)
    logging.getLogger("kernel")

def work():
    npusim.launch(log)
    host = npusim.ones(5).pin_memory().numpy()
    assert npusim.from_numpy(host).npu().sum().item() == 5

def fork():
    if not (child := os.fork()):
        signal.alarm(20)
        work()
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])

def repeat(step):
    while len(statuses) < 10:
        step()

statuses = []
sys.setswitchinterval(1e-5)
{before}
threads = [threading.Thread(target=repeat, args=[step]) for step in (work, work, fork, fork)]
for thread in threads:
    thread.start()
    time.sleep(0.01)
for thread in threads:
    thread.join()
print(set(statuses))
"""


@pytest.mark.parametrize("before", ["import npurt", "work()"], ids=["while importing", "while simulating"])
def test_forking_beside_busy_threads(before):
    command = [sys.executable, "-c", PROGRAM.format(before=before)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "Error" in result.stderr) == ("{0}\n", False), result.stderr


# One thread is held as it starts to run a module of npurt, and the main thread forks just then.
IMPORTS_NPURT = """
import os, signal, sys, threading, time

reached = threading.Event()

def pause(frame, event, argument):
    if frame.f_globals.get("__name__") == {module!r} and not reached.is_set():
        reached.set()
        time.sleep(0.3)

def load():
    sys.settrace(pause)
    import npurt

thread = threading.Thread(target=load)
thread.start()
assert reached.wait(60)
if not (child := os.fork()):
    signal.alarm(3)
    import npurt
    npurt.current_runtime().memory.allocate(16, 0)
    os._exit(0)
thread.join()
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize(
    "module",
    [
        "npurt.copy_rules",
        "npurt.core.host",
        "npurt.runtime.current",
    ],
)
def test_forking_while_another_thread_imports_npurt(module):
    command = [sys.executable, "-c", IMPORTS_NPURT.format(module=module)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout, "Error" in result.stderr) == ("0\n", False), result.stderr
