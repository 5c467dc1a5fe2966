"""Random programs, run step by step on the simulator, on the oracle and on plain sequential numpy."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

import npusim
from tests.runtime.oracle import Life, Oracle

SIZES = (24, 24, 48, 200)


@dataclass
class Buffer:
    tensor: npusim.Tensor
    model: np.ndarray
    life: Life | None


class Window:
    """One strided view of a buffer, as a tensor, as a numpy array and as a set of addresses."""

    def __init__(self, buffer, shape, strides, offset, dtype):
        size = np.dtype(dtype).itemsize
        self.life = buffer.life
        self.tensor = buffer.tensor.view(getattr(npusim, dtype)).as_strided(shape, strides, offset)
        self.model = np.ndarray(shape, dtype, buffer.model, offset * size, [step * size for step in strides])
        starts = (offset + row * strides[0] + column * strides[1] for row, column in np.ndindex(shape))
        base = self.life.address if self.life else 0
        addresses = {base + start * size + byte for start in starts for byte in range(size)}
        self.touched = [(self.life, addresses)] if self.life else []


class RandomProgram:
    """If `careful`, it waits wherever the oracle says that its operands or its temporaries need it.

    Each step has a current stream on every device, and works on one `device`, whose current one is `stream`.
    """

    def __init__(self, sim, seed, careful):
        self.sim, self.careful = sim, careful
        self.ascend = sim.profile.platform == "ascend"
        self.random = random.Random(seed)
        self.oracle = Oracle()
        self.devices = range(npusim.device_count())
        self.streams_of = [
            [npusim.default_stream(d), npusim.Stream(d), npusim.Stream(d)] for d in self.devices
        ]
        self.streams = [stream for streams in self.streams_of for stream in streams]
        self.events_of = [[[npusim.Event(), 0] for _ in range(3)] for _ in self.devices]
        self.events = [event for events in self.events_of for event in events]
        # By place, which is a device's index or a kind of host memory.
        self.buffers = {place: [] for place in (*self.devices, "pinned", "pageable")}
        self.kinds = Counter()
        self.counts = Counter()
        # The oracle is told where each temporary lands, as it is told where each tensor does.
        self.last_address = None
        allocate = sim.runtime.memory.allocate

        def logged(nbytes, device):
            allocation = allocate(nbytes, device)
            self.last_address = allocation.address
            return allocation

        sim.runtime.memory.allocate = logged

    def run(self, length):
        weights = {
            self.allocate: 4,
            self.free: 3,
            self.kernel: 5,
            self.copy_on_device: 2,
            self.copy_to_peer: 3 * (len(self.devices) - 1),
            self.upload: 3,
            self.download: 3,
            self.use_on_host: 3,
            self.record: 2,
            self.wait_event: 2,
            self.wait_stream: 2,
            self.query: 1,
            self.synchronize: 0.7,
            self.synchronize_device: 0.2,
            self.record_stream: 2,
            self.kernel_on_pinned: 1,
            self.empty_cache: 0.3,
        }
        for place in (*self.devices, *self.devices, "pinned", "pageable"):
            self.step(self.allocate, place)
        for action in self.random.choices(list(weights), list(weights.values()), k=length):
            self.step(action)
        for device in self.devices:
            npusim.synchronize(device)
        for buffer in (buffer for group in self.buffers.values() for buffer in group):
            self.expect(buffer.tensor.cpu().tolist(), buffer.model)

    def step(self, action, *args):
        self.current = [self.random.choice(streams) for streams in self.streams_of]
        self.device = self.random.choice(self.devices)
        self.stream = self.current[self.device]
        self.oracle.verdict = set()
        for stream in self.current:
            npusim.set_stream(stream)
        npusim.set_device(self.device)
        action(*args)
        before, self.counts = self.counts, Counter()
        for finding in self.sim.findings:
            self.counts[finding.kind] += finding.count * (finding.severity == "error")
        assert set(self.counts - before) == self.oracle.verdict, action.__name__
        self.kinds.update(self.oracle.verdict)

    def expect(self, values, model):
        if not self.kinds and not self.oracle.verdict:
            assert values == model.tolist()

    def window(self, places, shape=None, dtype="int32", other_than=None):
        group = [buffer for place in places for buffer in self.buffers[place]]
        group = [buffer for buffer in group if other_than is None or buffer.life is not other_than.life]
        buffer, pick = self.random.choice(group), self.random.randint
        rows, columns = shape or (pick(1, 3), pick(1, 3))
        step = self.random.choice((1, 1, 2))
        pitch = (columns - 1) * step + self.random.choice((1, 1, 2, 4))
        room = buffer.model.nbytes // np.dtype(dtype).itemsize - (rows - 1) * pitch - (columns - 1) * step
        offset = pick(0, min(room - 1, self.random.choice((6, 200))))
        return Window(buffer, (rows, columns), (pitch, step), offset, dtype)

    def prepare(self, stream, reads=(), writes=()):
        for other in self.streams if self.careful else ():
            if any(old.stream == other for _, old in self.oracle.conflicts(stream, reads, writes)):
                if stream is None:
                    self.synchronize(other)
                else:
                    self.wait_stream(other)

    def prepare_temporary(self):
        """For a call that is about to take a block from the stream's pool and write it."""
        for other in self.streams if self.careful else ():
            if any(old.stream == other for old in self.oracle.unordered_in_pool(self.stream)):
                self.wait_stream(other)

    def new_life(self, nbytes):
        size = -(-(nbytes + 32 * self.ascend) // 512) * 512
        return self.oracle.allocate(self.last_address, size, self.stream)

    def allocate(self, place=None):
        if place is None:
            place = self.random.choice((self.device, self.device, "pinned"))
        count, value = self.random.choice(SIZES), self.random.randrange(100)
        device = f"npu:{place}" if place in self.devices else "cpu"
        tensor = npusim.empty(count, dtype=npusim.int32, device=device, pin_memory=place == "pinned")
        life, stream = None, None
        if place in self.devices:
            self.stream = self.current[place]
            life, stream = (
                self.new_life(4 * count),
                self.random.choice((self.stream, *self.streams_of[place])),
            )
        elif place == "pinned":
            life = self.oracle.allocate_pinned(tensor.data_ptr(), 1 << (4 * count - 1).bit_length())
        touched = [(life, set(range(life.address, life.address + 4 * count)))] if life else []
        self.stream = stream or self.stream
        self.prepare(stream, writes=touched)
        with npusim.stream(stream):
            tensor.fill_(value)
        self.oracle.touch(stream, writes=touched)
        self.buffers[place].append(Buffer(tensor, np.full(count, value, np.int32), life))

    def free(self):
        place = self.random.choice((self.device, self.device, "pinned"))
        group = self.buffers[place]
        if len(group) > (1 if place == "pinned" else 2):
            self.oracle.free(group.pop(self.random.randrange(len(group))).life)

    def kernel(self):
        source, target = (
            self.window([self.device], dtype=self.random.choice(("int32", "uint8"))) for _ in "ab"
        )
        self.prepare(self.stream, source.touched, target.touched)
        duration = self.random.choice((1e-6, 1e-4))
        npusim.launch(_mix, reads=[source.tensor.t()], writes=[target.tensor], duration=duration)
        self.oracle.touch(self.stream, source.touched, target.touched)
        _mix(source.model, target.model)

    def kernel_on_pinned(self):
        """Unlike a copy, it does not make the pinned allocator hold the block."""
        source = self.window(["pinned"])
        target = self.window([self.device])
        self.prepare(self.stream, source.touched, target.touched)
        npusim.launch(_mix, reads=[source.tensor], writes=[target.tensor])
        self.oracle.touch(self.stream, source.touched, target.touched)
        _mix(source.model, target.model)

    def copy_on_device(self):
        source = self.window([self.device])
        target = self.window([self.device], source.model.shape, other_than=source)
        self.prepare(self.stream, source.touched, target.touched)
        target.tensor.copy_(source.tensor)
        self.oracle.touch(self.stream, source.touched, target.touched)
        target.model[...] = source.model

    def copy_to_peer(self):
        """The source's stream waits for the destination's and copies, and then the destination's waits for it.

        When the dtypes differ, Ascend casts into a temporary on the source's device, and omits the second wait.
        """
        peer = self.random.choice([device for device in self.devices if device != self.device])
        receiver, tails = self.current[peer], self.oracle.tails
        source = self.window([self.device], dtype=self.random.choice(("int32", "int32", "uint8")))
        target = self.window([peer], source.model.shape)
        casts_first = self.ascend and source.model.dtype != target.model.dtype
        # This comes first so that a careful program leaves it to the copy to wait for the receiver.
        tails[self.stream] |= tails[receiver]
        self.prepare(self.stream, source.touched, target.touched)
        if casts_first:
            self.prepare_temporary()
        target.tensor.copy_(source.tensor, self.random.random() < 0.5)
        if casts_first:
            cast = self.new_temporary(target.model.nbytes)
            self.oracle.touch(self.stream, source.touched, cast)
            self.oracle.touch(self.stream, cast, target.touched)
            self.oracle.free(cast[0][0])
        else:
            self.oracle.touch(self.stream, source.touched, target.touched)
            tails[receiver] |= tails[self.stream]
        target.model[...] = source.model

    def transfer(self):
        host = self.window(["pinned", "pinned", "pageable"])
        device = self.window([self.device], host.model.shape)
        non_blocking = self.random.random() < 0.85
        direct = host.touched if host.tensor.is_contiguous() else []
        if direct and non_blocking:
            host.life.recorded.add(self.stream)
        if not device.tensor.is_contiguous():
            self.prepare_temporary()
        return host, device, non_blocking, direct

    def temporary(self, device):
        """The contiguous bytes that a transfer moves: the view's own, or else a new block's."""
        if device.tensor.is_contiguous():
            return device.touched
        return self.new_temporary(device.model.nbytes)

    def new_temporary(self, nbytes):
        life = self.new_life(nbytes)
        return [(life, set(range(life.address, life.address + nbytes)))]

    def upload(self):
        host, device, non_blocking, direct = self.transfer()
        self.prepare(self.stream, direct, device.touched)
        self.prepare(None, [] if direct else host.touched)
        device.tensor.copy_(host.tensor, non_blocking)
        landing = self.temporary(device)
        if not direct:
            self.oracle.touch(None, host.touched)
        self.oracle.touch(self.stream, direct, landing)
        if not non_blocking or (self.ascend and not direct):
            self.oracle.host |= self.oracle.tails[self.stream]
        if landing is not device.touched:
            self.oracle.touch(self.stream, landing, device.touched)
            self.oracle.free(landing[0][0])
        device.model[...] = host.model

    def download(self):
        host, device, non_blocking, direct = self.transfer()
        self.prepare(self.stream, device.touched, host.touched)
        host.tensor.copy_(device.tensor, non_blocking)
        packed = self.temporary(device)
        if packed is not device.touched:
            self.oracle.touch(self.stream, device.touched, packed)
        self.oracle.touch(self.stream, packed, direct)
        if packed is not device.touched:
            self.oracle.free(packed[0][0])
        if not (non_blocking and direct):
            self.oracle.host |= self.oracle.tails[self.stream]
        if not direct:
            self.oracle.touch(None, writes=host.touched)
        host.model[...] = device.model

    def use_on_host(self):
        window = self.window(["pinned", "pinned", "pageable"], dtype=self.random.choice(("int32", "uint8")))
        route = self.random.choice(("tensor", "array", "alias"))
        view = window.tensor if route == "tensor" else window.tensor.numpy()
        view = npusim.from_numpy(view) if route == "alias" else view
        if self.random.random() < 0.5:
            self.prepare(None, window.touched)
            self.oracle.touch(None, window.touched)
            self.expect(view.tolist(), window.model)
        else:
            self.prepare(None, writes=window.touched)
            self.oracle.touch(None, writes=window.touched)
            view[...] = window.model[...] = self.random.randrange(100)

    def record(self):
        entry = self.random.choice(self.events_of[self.device])
        entry[0].record()
        entry[1] = self.oracle.tails[self.stream]

    def wait_event(self):
        event, tasks = self.random.choice(self.events)
        event.wait()
        self.oracle.tails[self.stream] |= tasks

    def wait_stream(self, other=None):
        other = other or self.random.choice(self.streams)
        self.stream.wait_stream(other)
        self.oracle.tails[self.stream] |= self.oracle.tails[other]

    def waitable(self):
        return self.random.choice([(self.stream, self.oracle.tails[self.stream]), *self.events])

    def query(self):
        target, tasks = self.waitable()
        if any(target.query() for _ in range(self.random.choice((1, 2, 20)))):
            self.oracle.host |= tasks

    def synchronize(self, stream=None):
        target, tasks = (stream, self.oracle.tails[stream]) if stream else self.waitable()
        target.synchronize()
        self.oracle.host |= tasks

    def synchronize_device(self):
        npusim.synchronize()
        self.host_has_seen(self.device)

    def host_has_seen(self, device):
        for stream in self.streams_of[device]:
            self.oracle.host |= self.oracle.tails[stream]

    def record_stream(self):
        buffer = self.random.choice(self.buffers[self.random.choice((self.device, *self.devices))])
        buffer.tensor.record_stream(self.stream)
        if self.ascend or self.stream != buffer.life.stream:
            buffer.life.recorded.add(self.stream)

    def empty_cache(self):
        reserved = [npusim.memory_reserved(device) for device in self.devices]
        npusim.empty_cache()
        for device in self.devices:
            if self.ascend or npusim.memory_reserved(device) < reserved[device]:
                self.host_has_seen(device)


def _mix(source, target):
    target[...] = (target.astype(np.int64) * 3 + source.sum(dtype=np.int64)) % 101
