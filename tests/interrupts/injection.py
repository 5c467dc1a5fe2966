"""Makes a signal arrive at a chosen line, with no timer."""

import signal
import sys
from itertools import count

from npusim._simulation.interrupts import _DeferredHandler
from npusim._simulation.safe_points import interruptibly


class Interrupt(BaseException):
    pass


def interrupt(number, frame):
    raise Interrupt


def interrupt_each_line(step):
    """Run `step` once for each line of the simulator that it reaches, with a signal there. Yields that line."""
    step()
    tried = set()
    for runs in count():
        line = _interrupt_a_new_line(step, tried)
        if line is None:
            assert runs > 3
            return
        yield line


def _interrupt_a_new_line(step, tried):
    chosen = None

    def trace(frame, event, argument):
        nonlocal chosen
        if chosen or not frame.f_globals.get("__name__", "").startswith(("npusim", "npurt")):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        # Python runs no handler at the last line of `interruptibly`.
        is_possible = frame.f_code is not interruptibly.__code__ or event == "call"
        if event in ("call", "line") and is_possible and line not in tried:
            tried.add(line)
            chosen = line
            _DeferredHandler(interrupt)(signal.SIGUSR1, frame)
        return trace

    outer_trace = sys.gettrace()
    try:
        sys.settrace(trace)
        step()
        _next_call()
    except Interrupt:
        return chosen
    finally:
        sys.settrace(outer_trace)
    assert chosen is None, f"a signal at {chosen} had not been raised by the program's next call"
    return None


def _next_call():
    pass
