"""Small programs for either front end. `api` is its module of tensors, and `streams` that of streams."""

import sys

import npusim
from tests.interrupts.injection import interrupt_each_line


def operators(api, streams, x, pinned):
    (x * 2).sum().item()


def stream_blocks(api, streams, x, pinned):
    side = streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        x.mul(2).record_stream(streams.default_stream())


def events(api, streams, x, pinned):
    event = streams.Event()
    event.record()
    event.query()
    event.synchronize()


def pinned_copies(api, streams, x, pinned):
    pinned.copy_(x, non_blocking=True)
    x.copy_(pinned, non_blocking=True)


def frees(api, streams, x, pinned):
    x.clone()
    streams.empty_cache()


def inner_simulation(api, streams, x, pinned):
    with npusim.Simulation():
        pass


STEPS = {
    step.__name__: step for step in (operators, stream_blocks, events, pinned_copies, frees, inner_simulation)
}


def check_simulation_survives(step, api, streams, device):
    simulation = npusim.current_simulation()
    x = api.ones(4, device=device)
    pinned = api.ones(4).pin_memory()
    for line in interrupt_each_line(lambda: step(api, streams, x, pinned)):
        assert npusim.current_simulation() is simulation, line
        assert streams.current_stream() == streams.default_stream(), line
        streams.synchronize()
        assert (x * 3).sum().item() == 12, line
        assert sys.getprofile() is None
