"""Seeded random programs, as lines of Python that mean the same to the native API and to PyTorch.

A line can use these names, which each interpreter supplies:

    xp          `npusim` or `torch`
    api         what has the streams: `npusim`, `torch.cuda` or `torch.npu`
    npu         what has Ascend's functions: `npusim` or `torch_npu`
    dev0, dev1  the two devices
    pinned      True, for `pin_memory=`
    s, e        three streams and two events for each device, as in `s[1][0]`, the default stream of device 1

Values are small whole numbers and halves, so that a sum is exact in any order.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

DEVICES = ("dev0", "dev1")
HOST_PLACES = ("pinned", "pinned", "pageable")
DTYPES = ("float32",) * 5 + ("float16", "float16", "bfloat16", "float64", "int32", "int64", "bool")
WHOLE, HALF, ROW, ELEMENT = (4, 4), (2, 4), (4,), ()
# The views of a whole tensor, by their shape.
VIEWS = {
    WHOLE: ("", "", ".t()"),
    HALF: ("[:2]", "[1:3]", "[2:]", "[::2]", "[1::2]", "[:, 1:3].t()"),
    ROW: ("[0]", "[3]", "[:, 2]"),
    ELEMENT: ("[0, 0]", "[3, 2]"),
}
# What is done to `f`, a device tensor of a dtype that ACL lacks.
FLOAT8_USES = {
    "fill_": "f.fill_(2)",
    "zero_": "f.zero_()",
    "assign to a slice": "f[1:3] = 2.0",
    "zeros": "f = xp.zeros_like(f)",
    "clone": "f = f.clone()",
    "contiguous": "f = f.t().contiguous()",
    "cast": "f = f.to(xp.float32)",
    "strided download": "f = f[::2].cpu()",
    "comparison": "f = f == f",
    "item": "f = xp.tensor(f[0, 0].item())",
}


class Step(NamedTuple):
    """`result` is the variable that the line sets, if any. A line that reads values to the host sets `value`."""

    kind: str
    source: str
    result: str | None = None
    # Plain PyTorch on the CPU skips the lines that only order work, and those that a device may refuse and did.
    only_orders: bool = False
    may_be_refused: bool = False


@dataclass
class Variable:
    """No two variables share memory: a line that may return its input deletes that."""

    name: str
    place: str
    shape: tuple
    may_be_private: bool = False
    # It was made from a pinned tensor by a call that may copy.
    may_be_pageable: bool = False
    surely_holds_floats: bool = False


class Generator:
    """A `careful` program has no race. Steps whose kind is in `switched_off` are left out.

    Each method in `WEIGHTS` returns a step, or None if it has none. It changes no variable itself, but leaves
    what the step uses, makes and deletes in `used`, `made` and `deleted`.
    """

    def __init__(self, seed, ascend, careful, switched_off=()):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.ascend, self.careful, self.switched_off = ascend, careful, switched_off
        self.steps, self.variables = [], []
        self.names = (f"t{number}" for number in range(10**6))
        self.streams = [0, 0]
        self.is_pinned_memory_in_use = False

    def generate(self, length):
        for place in (*DEVICES, *DEVICES, "pinned", "pinned", "pageable"):
            self.add_variable(place)
        for method in self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=length):
            self.used, self.made, self.deleted = [], None, None
            self.index = self.pick((0, 0, 1))
            self.device = DEVICES[self.index]
            step = method(self)
            if step is not None:
                self.commit(step)
        self.synchronize_all()
        for variable in self.variables:
            self.steps.append(Step("final values", f"value = {variable.name}.cpu().tolist()"))
        return self.steps

    def commit(self, step):
        # A kind that is switched off takes the narrower kinds with it.
        kinds = [step.kind]
        if any(variable.may_be_private for variable in self.used):
            kinds += [f"{kind}, private format" for kind in kinds]
        if len(self.used) == 2 and self.used[0] is self.used[1]:
            memory = "device" if self.used[0].place in DEVICES else "pinned"
            kinds += [f"{kind}, within one {memory} tensor" for kind in kinds]
        if any(kind in self.switched_off for kind in kinds):
            return
        step = step._replace(kind=kinds[-1])
        if self.careful and self.is_pinned_memory_in_use and any(v.place == "pinned" for v in self.used):
            self.synchronize_all()
        if self.deleted:
            self.variables.remove(self.deleted)
            step = step._replace(source=f"{step.source}; del {self.deleted.name}".removeprefix("; "))
        if self.made:
            self.variables.append(self.made)
            step = step._replace(result=self.made.name)
        self.steps.append(step)
        self.is_pinned_memory_in_use |= "non_blocking=True" in step.source
        # Ascend does not order a cast between devices before the destination's stream.
        if self.careful and self.ascend and "between devices" in step.kind:
            self.synchronize_all()

    def synchronize_all(self):
        self.steps.append(Step("synchronize", "api.synchronize(0); api.synchronize(1)", only_orders=True))
        self.is_pinned_memory_in_use = False

    # Parts of a line

    def add_variable(self, place):
        dtype = self.dtype()
        variable = Variable(next(self.names), place, WHOLE, surely_holds_floats="float" in dtype)
        rows = [[self.random.randrange(4) for _ in range(4)] for _ in range(4)]
        source = f"{variable.name} = xp.tensor({rows}, dtype={dtype}, {_placed(place)})"
        self.variables.append(variable)
        self.steps.append(Step("tensor", source, variable.name))
        return variable

    def operand(self, place, shape=None):
        """A view of some variable.

        Taking one twice can be an overlap. A careful program never does, and no program does with pageable
        memory, where PyTorch's CPU code runs unwatched.
        """
        shape = self.shape() if shape is None else shape
        fitting = [each for each in self.variables if each.place == place and each.shape in (WHOLE, shape)]
        for taken in self.used:
            if self.careful or taken.place == "pageable" or taken.may_be_pageable:
                fitting = [each for each in fitting if each is not taken]
        variable = self.pick(fitting) if fitting else self.add_variable(place)
        self.used.append(variable)
        return variable.name + (self.pick(VIEWS[shape]) if variable.shape == WHOLE else "")

    def new(self, place, shape, may_be_private=False):
        self.made = Variable(next(self.names), place, shape, may_be_private)
        return self.made.name

    def new_like_operand(self, place, shape):
        name = self.new(place, shape, place in DEVICES and self.used[0].may_be_private)
        self.made.may_be_pageable = place == "pinned" and self.used[0].place == "pinned"
        return name

    def shape(self):
        return self.pick((WHOLE, WHOLE, WHOLE, HALF, HALF, ROW, ELEMENT))

    def place(self):
        return self.pick((self.device, self.device, self.device, *HOST_PLACES[1:]))

    def dtype(self):
        return f"xp.{self.pick(DTYPES)}"

    def blocking(self):
        return f"non_blocking={self.random.random() < 0.7}"

    def number(self):
        return self.pick(("0", "1", "2", "3", "2.0", "0.5", "True"))

    def stream(self):
        return f"s[{self.pick((self.index, self.index, 0, 1))}][{self.random.randrange(3)}]"

    # Copies

    def ends(self):
        """The direction of a copy, its destination's place and its source's."""
        host, other_host, peer = self.pick(HOST_PLACES), self.pick(HOST_PLACES), DEVICES[1 - self.index]
        return self.pick(
            [("upload", self.device, host), ("download", host, self.device)] * 3
            + [("on a device", self.device, self.device), ("between devices", peer, self.device)] * 2
            + [("on the host", host, other_host)]
        )

    def copy(self):
        direction, target, source = self.ends()
        shape = self.shape()
        broadcast = self.pick((ROW, ELEMENT)) if shape and self.random.random() < 0.2 else shape
        line = f"{self.operand(target, shape)}.copy_({self.operand(source, broadcast)}, {self.blocking()})"
        return Step(f"copy_ {direction}", line, may_be_refused=not self.careful)

    def to(self):
        direction, target, source = self.ends()
        shape, blocking = self.shape(), self.blocking()
        operand = self.operand(source, shape)
        arguments = [target if target in DEVICES else "'cpu'", blocking]
        if self.random.random() < 0.5:
            arguments.append(f"dtype={self.dtype()}")
        if self.random.random() < 0.2:
            arguments.append(self.pick(("copy=True", "memory_format=xp.contiguous_format")))
        if direction == "download":
            target = "pinned" if blocking.endswith("True") else "pageable"
        elif direction in ("on a device", "on the host"):
            target, self.deleted = source, self.used[0]
        name = self.new_like_operand(target, shape)
        return Step(f"to {direction}", f"{name} = {operand}.to({', '.join(arguments)})")

    def clone(self):
        place, shape = self.place(), self.shape()
        operand = self.operand(place, shape)
        name = self.new_like_operand(place if place in DEVICES else "pageable", shape)
        self.made.surely_holds_floats = self.used[0].surely_holds_floats
        return Step("clone", f"{name} = {operand}.clone()")

    def contiguous_or_cast(self):
        place, shape = self.place(), self.shape()
        operand, self.deleted = self.operand(place, shape), self.used[0]
        kind, call = self.pick((("contiguous", "contiguous()"), ("cast", f"to({self.dtype()})")))
        return Step(kind, f"{self.new_like_operand(place, shape)} = {operand}.{call}")

    # Writes

    def fill(self):
        kind, call = self.pick((("fill_", f"fill_({self.number()})"), ("zero_", "zero_()")))
        return Step(kind, f"{self.operand(self.place())}.{call}")

    def assign(self):
        place = self.place()
        target = self.operand(place, ROW)
        where, index = self.pick((("an element", "0"), ("a slice", "1:3"), ("a slice of one", "1:2")))
        what = self.pick(("a number", "a number", "a CPU scalar", "a pinned scalar", "a device scalar"))
        value = self.scalar(what)
        return Step(f"assign {what} to {where} on {_side(place)}", f"{target}[{index}] = {value}")

    def scalar(self, what):
        if what == "a number":
            return self.number()
        if what == "a CPU scalar":
            return f"xp.tensor({self.number()})"
        return self.operand("pinned" if what == "a pinned scalar" else self.device, ELEMENT)

    def fill_with_tensor(self):
        what = self.pick(("a CPU scalar", "a pinned scalar", "a device scalar"))
        return Step(f"fill_ with {what}", f"{self.operand(self.device)}.fill_({self.scalar(what)})")

    # Operators

    def arithmetic(self):
        place, shape = self.place(), self.shape()
        left = self.operand(place, shape)
        what = self.pick(("a number", "a CPU scalar", "a pinned scalar", "a tensor", "a tensor"))
        right = self.operand(place, self.pick((shape, ELEMENT))) if what == "a tensor" else self.scalar(what)
        if self.random.random() < 0.4:
            kind = f"in-place arithmetic with {what}"
            if not self.used[0].surely_holds_floats:
                any_dtype_takes = "in-place arithmetic with a boolean", self.pick(("True", "xp.tensor(True)"))
                kind, right = self.pick(
                    (any_dtype_takes, (f"in-place arithmetic that may need a cast, on {_side(place)}", right))
                )
            line = f"{left}.{self.pick(('add_', 'mul_'))}({right})"
            return Step(kind, line, may_be_refused=not self.careful)
        if self.random.random() < 0.3:
            left, right = right, left
        name = self.new(place if place in DEVICES else "pageable", shape)
        return Step(f"arithmetic with {what}", f"{name} = {left} {self.pick(('+', '+', '*', '>'))} {right}")

    def two_views_of_one_storage(self):
        self.operand(self.device, WHOLE)
        name = self.used[0].name
        if self.random.random() < 0.5:
            return Step("two views, in place", f"{name}[:2].add_({name}[2:])")
        return Step("two views", f"{self.new(self.device, HALF)} = {name}[::2] + {name}[1::2]")

    def reduce(self):
        place = self.place()
        operand = self.operand(place, WHOLE)
        call, shape = self.pick(
            [(call, ELEMENT) for call in ("sum()", "max()", "any()", "float().mean()")]
            + [(call, ROW) for call in ("sum(0)", "amax(1)")]
        )
        return Step(
            "reduce", f"{self.new(place if place in DEVICES else 'pageable', shape)} = {operand}.{call}"
        )

    def matmul(self):
        shape = self.pick((WHOLE, HALF, ROW))
        left, right = self.operand(self.device, shape), self.operand(self.device, WHOLE)
        return Step("matmul", f"{self.new(self.device, shape)} = xp.matmul({left}.float(), {right}.float())")

    # Reads by the host

    def read(self):
        place = self.pick((self.device, "pinned"))
        kind = self.pick(("item", "tolist", "equal"))
        shape = ELEMENT if kind == "item" else self.shape()
        operand = self.operand(place, shape)
        other = self.operand(place, shape) if kind == "equal" else ""
        return Step(f"{kind} on {_side(place)}", f"value = {operand}.{kind}({other})")

    def index_on_host(self):
        operand = self.operand("pinned", WHOLE)
        index = self.pick(("[0, 3]", ":, [2]", "[0, 3], [0, 2]", "xp.tensor([True, False, False, True])"))
        if self.random.random() < 0.5:
            return Step("indexed read on the host", f"value = {operand}[{index}].tolist()")
        return Step("indexed write on the host", f"{operand}[{index}] = {self.number()}")

    def use_through_numpy(self):
        # PyTorch cannot give numpy a bfloat16 tensor.
        self.operand("pinned", WHOLE)
        name, index = self.used[0].name, self.pick(("0", "2:", "[0, 3]", ":, 1"))
        array = f"({name}.view(xp.int16) if {name}.dtype == xp.bfloat16 else {name}).numpy()"
        if self.random.random() < 0.5:
            return Step("read through numpy", f"value = {array}[{index}].tolist()")
        return Step("write through numpy", f"{array}[{index}] = 0")

    # Allocations

    def factory(self):
        place = self.place()
        kind, arguments, shape = self.pick(
            (
                ("tensor", "[1, 0, 3, 2]", ROW),
                ("tensor", self.number(), ELEMENT),
                ("scalar_tensor", self.number(), ELEMENT),
                ("arange", "4", ROW),
                ("full", f"(4, 4), {self.number()}", WHOLE),
                ("zeros", "4, 4", WHOLE),
                ("ones", "4, 4", WHOLE),
            )
        )
        dtype = self.pick(("None", self.dtype().replace("bool", "int64")))
        line = f"{self.new(place, shape)} = xp.{kind}({arguments}, dtype={dtype}, {_placed(place)})"
        return Step(f"{kind} on {_side(place)}", line)

    def free(self):
        self.deleted = self.pick(self.variables)
        return Step("free", "")

    def record_stream(self):
        return Step(
            "record_stream", f"{self.operand(self.device)}.record_stream({self.stream()})", only_orders=True
        )

    # Order

    def switch_stream(self):
        old, new = self.streams[self.index], self.random.randrange(3)
        self.streams[self.index] = new
        line = f"api.set_stream(s[{self.index}][{new}])"
        if self.careful or self.random.random() < 0.3:
            line += f"; s[{self.index}][{new}].wait_stream(s[{self.index}][{old}])"
        return Step("set_stream", line, only_orders=True)

    def order(self):
        event = f"e[{self.index}][{self.random.randrange(2)}]"
        record = ("record", f"{event}.record(s[{self.index}][{self.streams[self.index]}])")
        kind, line = self.pick(
            [record, ("wait_event", f"{self.stream()}.wait_event({event})")] * 3
            + [("wait_stream", f"{self.stream()}.wait_stream({self.stream()})")] * 2
            + [
                ("synchronize", f"{self.pick((event, self.stream()))}.synchronize()"),
                ("synchronize", f"api.synchronize({self.index})"),
                ("query", f"while not {self.pick((event, self.stream()))}.query(): pass"),
            ]
        )
        return Step(kind, line, only_orders=True)

    # Ascend's own. CUDA has the dtype, and must take it through both front ends.

    def float8(self):
        kind, use = self.pick(list(FLOAT8_USES.items()))
        made = f"f = xp.ones(4, 4).to(xp.float8_e5m2fnuz).to({self.device})"
        line = f"{made}; {use}; value = f.cpu().float().tolist(); del f"
        return Step(f"float8 {kind}", line, may_be_refused=self.ascend)

    def format_cast(self):
        if not self.ascend:
            return None
        shape = self.pick((WHOLE, WHOLE, WHOLE, HALF))
        operand, self.deleted = self.operand(self.device, shape), self.used[0]
        number = self.pick((29, 29, 29, 3, 2))  # FRACTAL_NZ, NC1HWC0 and ND
        line = f"{self.new(self.device, shape, number != 2)} = npu.npu_format_cast({operand}, {number})"
        self.made.surely_holds_floats = self.used[0].surely_holds_floats
        return Step("npu_format_cast", line, may_be_refused=self.used[0].may_be_private)


def _side(place):
    return "a device" if place in DEVICES else "the host"


def _placed(place):
    if place in DEVICES:
        return f"device={place}"
    return "pin_memory=pinned" if place == "pinned" else "device='cpu'"


WEIGHTS = {
    Generator.copy: 8,
    Generator.to: 5,
    Generator.clone: 2,
    Generator.contiguous_or_cast: 2,
    Generator.fill: 2,
    Generator.fill_with_tensor: 1,
    Generator.assign: 4,
    Generator.arithmetic: 6,
    Generator.two_views_of_one_storage: 1.5,
    Generator.reduce: 1.5,
    Generator.matmul: 1,
    Generator.read: 3,
    Generator.index_on_host: 2,
    Generator.use_through_numpy: 1,
    Generator.factory: 3,
    Generator.free: 4,
    Generator.record_stream: 1.5,
    Generator.switch_stream: 8,
    Generator.order: 5,
    Generator.float8: 1,
    Generator.format_cast: 3,
}
