"""Ctrl-C and time-outs end a program's work cleanly, wherever they land."""

import gc
import os
import random
import signal
import threading
import time

import pytest
import torch

from tests.interrupts.steps import STEPS, check_simulation_survives
from tests.torch_ops.support import ones, side_stream

ROUNDS = 100


class TimedOut(BaseException):
    pass


def time_out(number, frame):
    raise TimedOut


def train_for_ever(weight, side):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        with torch.cuda.stream(side):
            (weight * 2).sin().sum().backward()
    pytest.fail("the signal was lost")


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGALRM, TimedOut)]
)
def test_every_signal_is_raised_and_the_simulation_stays_usable(sim, number, error):
    chance = random.Random(0)
    signal.signal(signal.SIGALRM, time_out)
    weight, side = ones(4, requires_grad=True), side_stream()
    for _ in range(ROUNDS):
        sender = threading.Timer(chance.uniform(0.001, 0.004), os.kill, [os.getpid(), number])
        with pytest.raises(error):
            sender.start()
            train_for_ever(weight, side)
        sender.join()
    torch.cuda.synchronize()
    assert weight.sum().item() == 4


def test_programs_see_their_own_handlers(sim):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    signal.signal(signal.SIGUSR1, time_out)
    assert signal.signal(signal.SIGUSR1, signal.SIG_DFL) is time_out
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


def test_time_outs_during_backward_are_raised(sim):
    gc.collect()  # Python itself loses a signal that lands in the finaliser of some library's garbage.
    gc.disable()
    chance = random.Random(0)
    signal.signal(signal.SIGALRM, time_out)
    for _ in range(ROUNDS):
        result = ones(4, requires_grad=True)
        result.register_hook(lambda _: time.sleep(20))
        for _ in range(10):
            result = result.sin()
        loss = result.sum()
        loss.register_hook(
            lambda _: signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 6e-4)) and None
        )
        with pytest.raises(TimedOut):
            loss.backward()


@pytest.mark.parametrize("step", STEPS)
def test_a_signal_at_any_line_is_raised_and_the_simulation_survives(sim, step):
    check_simulation_survives(STEPS[step], torch, torch.cuda, "cuda")
