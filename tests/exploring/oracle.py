"""Small random stream programs, and all their results by brute force on a model that shares no code with npusim.

A program works on two memories of three cells each: "device" and "host" (pinned). Its result is what the host
read and what its queries answered, and then both memories.
"""

import random

import numpy as np

import npusim

CELLS = 3
START = ((1, 2, 3), (4, 5, 6))
DEVICE, HOST = 0, 1


def random_program(seed, length, streams=3):
    rng = random.Random(seed)

    def step(number, may_branch):
        stream, event = rng.randrange(streams), rng.randrange(2)
        target, source = rng.randrange(CELLS), rng.randrange(CELLS)
        kinds = ["mix", "fill", "upload", "download", "record", "wait", "read", "write", "sync", "sync_event"]
        kind = rng.choices([*kinds, "query"], [5, 1, 2, 2, 3, 2, 2, 1, 0.5, 0.5, 2 * may_branch])[0]
        branches = (step(number + 20, False), step(number + 40, False)) if kind == "query" else ()
        return kind, stream, event, target, source, number + 7, branches

    return tuple(step(number, True) for number in range(length))


def brute_force(program, streams=3):
    """Interleave the host and every stream in every way. A queue holds steps, and for a wait a point."""
    results, seen = set(), set()
    todo = [(program, ((),) * streams, (0,) * streams, (None, None), START, ())]
    while todo:
        state = todo.pop()
        if state in seen:
            continue
        seen.add(state)
        moves = [*_device_moves(*state), *_host_moves(*state)]
        if not moves:
            assert not state[0] and not any(state[1])
            results.add((state[5], state[4]))
        todo += moves
    return results


def _put(items, index, value):
    return (*items[:index], value, *items[index + 1 :])


def _store(memory, side, cell, value):
    return _put(memory, side, _put(memory[side], cell, value))


def _has_passed(point, done):
    return point is None or done[point[0]] >= point[1]


def _device_moves(rest, queues, done, events, memory, log):
    for stream, queue in enumerate(queues):
        if not queue:
            continue
        (kind, _, _, target, source, number, _), point = queue[0]
        if not _has_passed(point, done):
            continue
        after = memory
        if kind == "mix":
            after = _store(memory, DEVICE, target, memory[DEVICE][source] * 3 + number)
        elif kind == "fill":
            after = _put(memory, DEVICE, (number, memory[DEVICE][1], number))
        elif kind == "upload":
            after = _store(memory, DEVICE, target, memory[HOST][source])
        elif kind == "download":
            after = _store(memory, HOST, target, memory[DEVICE][source])
        yield rest, _put(queues, stream, queue[1:]), _put(done, stream, done[stream] + 1), events, after, log


def _host_moves(rest, queues, done, events, memory, log):
    if not rest:
        return
    step, rest = rest[0], rest[1:]
    kind, stream, event, target, source, number, branches = step
    if kind == "read":
        log += (memory[HOST][source],)
    elif kind == "write":
        memory = _store(memory, HOST, target, number)
    elif kind == "query":
        answer = _has_passed(events[event], done)
        rest, log = (branches[answer], *rest), (*log, answer)
    elif kind in ("sync", "sync_event"):
        if queues[stream] if kind == "sync" else not _has_passed(events[event], done):
            return
    else:
        queues = _put(queues, stream, (*queues[stream], (step, events[event] if kind == "wait" else None)))
        if kind == "record":
            events = _put(events, event, (stream, done[stream] + len(queues[stream])))
    yield rest, queues, done, events, memory, log


def on_npusim(program, streams=3):
    lanes = [npusim.Stream() for _ in range(streams)]
    events = [npusim.Event(), npusim.Event()]
    device, host = npusim.tensor(START[DEVICE]).to("npu"), npusim.tensor(START[HOST]).pin_memory()
    npusim.synchronize()
    log = []

    def perform(kind, stream, event, target, source, number, branches):
        to, origin = slice(target, target + 1), slice(source, source + 1)
        with npusim.stream(lanes[stream]):
            if kind == "mix":
                npusim.launch(
                    lambda x, y: np.copyto(y, x * 3 + number), [device[origin]], [device[to]], pure=True
                )
            elif kind == "fill":
                device[::2].fill_(number)
            elif kind == "upload":
                device[to].copy_(host[origin], non_blocking=True)
            elif kind == "download":
                host[to].copy_(device[origin], non_blocking=True)
            elif kind == "record":
                events[event].record()
            elif kind == "wait":
                events[event].wait()
            elif kind == "read":
                log.append(host[source].item())
            elif kind == "write":
                host[to].fill_(number)
            elif kind == "sync":
                lanes[stream].synchronize()
            elif kind == "sync_event":
                events[event].synchronize()
            else:
                log.append(events[event].query())
                perform(*branches[log[-1]])

    for step in program:
        perform(*step)
    npusim.synchronize()
    return tuple(log), (tuple(device.tolist()), tuple(host.tolist()))
