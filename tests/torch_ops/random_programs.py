"""Random programs of PyTorch's operators on two devices, with two streams each, and the races that they have.

What each call reads and writes is written down here from PyTorch's documentation, and order is worked out by
brute force. Nothing is asked of npusim.
"""

import random
from collections import defaultdict
from itertools import product
from typing import NamedTuple

DEVICES, STREAMS, TENSORS = 2, 2, 6
# Each tensor is 8 x 4, and an operand is four of its rows.
ROWS, WINDOW = 8, 4
_ROWS_NAMED = {"": range(WINDOW), "0": [0], "1": [1], "02": [0, 2]}


class Call(NamedTuple):
    """`a` to `d` are operands. In `reads` and `writes`, "a02" means rows 0 and 2 of `a`.

    The host waits for the stream after it has read `awaited`, and before the rest.
    """

    source: str
    reads: str = ""
    writes: str = ""
    awaited: str = ""


_ADAM = (
    "[a], [b], [c], [d], [], [one], lr=0.1, beta1=0.9, beta2=0.9, weight_decay=0.1, eps=1.0, amsgrad=False, "
)
_SGD = "[a], [b], [c], weight_decay=0.0, momentum=0.9, lr=0.1, dampening=0.0, nesterov=False, is_first_step=False, "
CALLS = [
    Call("torch.add(b, c, out=a)", "b c", "a"),
    Call("a.mul_(b.tanh())", "b", "a"),
    Call("a.lerp_(b, 0.5)", "b", "a"),
    Call("a.fill_(0.5)", "", "a"),
    Call("a.copy_(b.T)", "b", "a"),
    Call("a[1].copy_(b[0])", "b0", "a1"),
    Call("a.copy_(torch.ones_like(b) + c.new_zeros(4))", "", "a"),
    Call("torch.where(b > 0, c, d, out=a)", "b c d", "a"),
    Call("a.sum(0), b.softmax(1), c.sort()", "a b c"),
    Call("torch.cat([a, b])", "a b"),
    Call("torch.cumsum(b, 0, out=a)", "b", "a"),
    Call("torch.mm(b, c, out=a).tanh_()", "b c", "a"),
    Call("torch.addmm(a, b, c)", "a b c"),
    Call("torch.addmm(a, b, c, beta=0)", "b c"),
    Call("a.addmm_(b, c, beta=0).tanh_()", "b c", "a"),
    Call("F.linear(a, b, c[0])", "a b c0"),
    Call("F.conv2d(a[None], b[None, None])", "a b"),
    Call("F.layer_norm(a, (4,), b[0], b[1])", "a b0 b1"),
    Call("F.batch_norm(a, b[0], c[1])", "a b0 c1"),
    Call("F.batch_norm(a, b[0], c[1], training=True)", "a", "b0 c1"),
    Call("aten.avg_pool2d_backward(a[None], b[None], [1], [1], [0], False, True, None)", "a"),
    Call("aten.threshold_backward(a, b, 0)", "a b"),
    Call("F.scaled_dot_product_attention(a[None, None], b[None, None], c[None, None])", "a b c"),
    Call("a[even]", "a02"),
    Call("F.embedding(even, a)", "a02"),
    Call("a.index_add_(0, even, b[::2])", "b02", "a02"),
    Call("a[even] = b[0]", "b0", "a02"),
    Call("torch._foreach_add_([a, b], [c, d], alpha=0.5)", "c d", "a b"),
    Call("torch._foreach_norm([a, b])", "a b"),
    Call("torch._foreach_zero_([a, b])", "", "a b"),
    Call(f"d.abs_(); torch._fused_adam_({_ADAM}maximize=False)", "b", "a c d"),
    Call(f"d.abs_(); torch._fused_adamw_({_ADAM}maximize=True)", "b", "a c d"),
    Call(f"d.abs_(); torch._fused_adamw_({_ADAM}maximize=False, grad_scale=one * 2)", "", "a b c d"),
    Call(f"torch._fused_sgd_({_SGD}maximize=False)", "b", "a c"),
    Call(f"torch._fused_sgd_({_SGD}maximize=False, grad_scale=one * 2)", "", "a b c"),
    Call("a.sum().item()", awaited="a"),
    Call("a.masked_fill_(diagonal, b[0].sum())", "", "a", awaited="b0"),
    Call("a.index_fill_(0, even, b[1].sum())", "", "a02", awaited="b1"),
]


class Step(NamedTuple):
    """`source` runs with `stream`, a pair of a device and a number, as that device's current stream."""

    source: str
    stream: tuple[int, int]


class Order:
    """A task is one bit, and a set of tasks is an integer."""

    def __init__(self):
        self.next_task = 1
        self.host = 0
        self.tails = defaultdict(int)
        self.accesses = []

    def copy(self):
        twin = Order()
        twin.next_task, twin.host = self.next_task, self.host
        twin.tails, twin.accesses = self.tails.copy(), self.accesses.copy()
        return twin

    def launch(self, stream, reads, writes):
        """Return whether the task races with an earlier one."""
        before = self.host | self.tails[stream]
        unordered = [(read, written) for task, read, written in self.accesses if not task & before]
        self.accesses.append((self.next_task, reads, writes))
        self.tails[stream] = before | self.next_task
        self.next_task *= 2
        return any(written & (reads | writes) or read & writes for read, written in unordered)


def _operand(rng, device, tensor):
    """Its source, and its rows."""
    start = rng.choice([0, 2, 4])
    return f"t[{device}][{tensor}][{start}:{start + WINDOW}]", [
        (device, tensor, start + row) for row in range(WINDOW)
    ]


def _call(rng, order, stream):
    call = rng.choice(CALLS)
    operands = {
        name: _operand(rng, stream[0], tensor)
        for name, tensor in zip("abcd", rng.sample(range(TENSORS), 4), strict=True)
    }

    def rows(words):
        return {operands[word[0]][1][row] for word in words.split() for row in _ROWS_NAMED[word[1:]]}

    races = False
    if call.awaited:
        races = order.launch(stream, rows(call.awaited), set())
        order.host |= order.tails[stream]
    races |= order.launch(stream, rows(call.reads), rows(call.writes))
    return f"a, b, c, d = {', '.join(source for source, _ in operands.values())}; {call.source}", races


def _peer_copy(rng, order, stream):
    """It runs on the source's current stream. The destination's current stream and that one wait for each other."""
    far = 1 - stream[0], rng.randrange(STREAMS)
    (source, reads), (target, writes) = (
        _operand(rng, each[0], rng.randrange(TENSORS)) for each in (stream, far)
    )
    order.tails[stream] |= order.tails[far]
    races = order.launch(stream, set(reads), set(writes))
    order.tails[far] |= order.tails[stream]
    return f"with on({far}): {target}.copy_({source}, non_blocking=True)", races


def _wait(rng, order, stream):
    other = rng.choice(list(product(range(DEVICES), range(STREAMS))))
    kind = rng.randrange(6)
    if kind == 0:
        order.host |= order.tails[other]
        return f"streams[{other}].synchronize()", False
    if kind == 1:
        for number in range(STREAMS):
            order.host |= order.tails[other[0], number]
        return f"torch.cuda.synchronize({other[0]})", False
    order.tails[stream] |= order.tails[other]
    return f"streams[{stream}].wait_stream(streams[{other}])", False


def generate(seed, length=25):
    """Steps with no race, and one more step that races with them."""
    rng = random.Random(seed)
    order, steps = Order(), []
    while True:
        stream = rng.randrange(DEVICES), rng.randrange(STREAMS)
        (make,) = rng.choices([_call, _peer_copy, _wait], [12, 1, 2])
        after = order.copy()
        source, races = make(rng, after, stream)
        if races and len(steps) >= length:
            return steps, Step(source, stream)
        if not races:
            order = after
            steps.append(Step(source, stream))
