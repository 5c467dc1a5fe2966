"""Ways to touch pinned memory, and a program that tries each of them.

A way is one statement. It touches all of `t`, a pinned tensor of 1024 bytes, and no other pinned byte. It may use
`a`, its array; `p`, a plain view of that; `m`, a memoryview; `s`, its storage; and `address`.
"""

import re


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


READS = _lines("""
    r = t.sum()
    r = t.tolist()
    r = a.sum()
    r = a.tobytes()
    r = p.sum()
    r = p.max()
    r = p + 1
    r = p[::-1].copy()
    r = p.astype(float)
    r = p.tolist()
    r = list(p)
    r = np.sort(p)
    r = np.array(t)
    r = np.array(a)
    r = np.array(a, subok=True)
    r = np.array([a, a])
    r = np.asarray(t).sum()
    r = np.asarray(t, np.float64)
    r = np.from_dlpack(t).sum()
    r = np.frombuffer(a, np.uint8).sum()
    r = np.concatenate([p, p])
    r = np.mean(t.numpy())
    r = np.arange(256)[a]
    r = np.zeros(1024); r[:] = a
    r = np.zeros(1024); r[np.arange(1024)] = a
    r = np.zeros(1024, np.uint8); np.copyto(r, p)
    r = np.ones(1024).dot(a)
    r = np.ones(256, "f4") @ p.view("f4")
    r = bytes(m)
    r = bytearray(a)
    r = m.tolist()
    r = m.hex()
    r = b"".join([m, m])
    r = sum(m)
    r = struct.unpack("1024B", a)
    r = array.array("B"); r.frombytes(a)
    r = base64.b64encode(a)
    r = hashlib.md5(a).digest()
    r = hashlib.sha256(m).digest()
    r = hashlib.blake2b(m).digest()
    r = zlib.crc32(a)
    r = zlib.decompress(zlib.compress(a))
    r = pickle.loads(pickle.dumps(p))
    r = pickle.loads(pickle.dumps(p, 5))
    r = pickle.loads(pickle.dumps(t))
    r = copy.deepcopy(p)
    r = ctypes.string_at(address, 1024)
    r = ctypes.string_at(a.ctypes.data, 1024)
    r = list((ctypes.c_uint8 * 1024).from_buffer(a))
    r = jitted_sum(a)
    r = jitted_parallel_sum(p)
    r = safetensors.torch.save({"x": t})
    r = io.BytesIO(a).getvalue()
    f = io.BytesIO(); f.write(a); r = f.getvalue()
    f = io.BytesIO(); np.save(f, p); r = f.getvalue()
    np.savez(path.with_suffix(".npz"), x=t); r = np.load(path.with_suffix(".npz"))["x"]
    np.save(path.with_suffix(".npy"), p); r = np.load(path.with_suffix(".npy"))
    torch.save(t, path); r = torch.load(path)
    path.write_bytes(a); r = path.read_bytes()
    p.tofile(path); r = path.read_bytes()
    a.tofile(path); r = path.read_bytes()
    raw.write(a); r = path.read_bytes()
    os.write(raw.fileno(), m); r = path.read_bytes()
    os.pwrite(raw.fileno(), m, 0); r = path.read_bytes()
    os.writev(raw.fileno(), [m[:9], m[9:]]); r = path.read_bytes()
    os.pwritev(raw.fileno(), [m[:9], m[9:]], 0); r = path.read_bytes()
    near.sendall(a); r = far.recv(1024)
    near.sendmsg([m[:9], m[9:]]); r = far.recv(1024)
    sender.send_bytes(m); r = receiver.recv_bytes()
    r = [s[i] for i in range(t.storage_offset(), t.storage_offset() + 1024)]
    r = torch.from_dlpack(torch.to_dlpack(t)).sum()
    r = torch.frombuffer(m, dtype=torch.uint8).sum()
""")

WRITES = _lines("""
    t.fill_(9)
    a[:] = 9
    p[:] = 9
    p.fill(9)
    p += 1
    p[::-1].sort()
    p[np.arange(1024)] = 9
    np.add(np.ones(1024, np.uint8), 1, out=p)
    np.copyto(p, 9)
    np.asarray(t)[...] = 9
    np.from_dlpack(t)[...] = 9
    np.random.default_rng(0).random(out=a.view("f8"))
    m[:] = NINES
    m[:] = bytes(m)
    struct.pack_into("1024B", a, 0, *NINES)
    ctypes.memset(address, 9, 1024)
    ctypes.memmove(address, NINES, 1024)
    jitted_fill(a)
    jitted_parallel_fill(p)
    io.BytesIO(NINES).readinto(a)
    path.write_bytes(NINES); raw.readinto(a)
    path.write_bytes(NINES); io.BufferedReader(raw, 16).readinto(m)
    path.write_bytes(NINES); os.readv(raw.fileno(), [m[:9], m[9:]])
    path.write_bytes(NINES); os.preadv(raw.fileno(), [m], 0)
    far.sendall(NINES); near.recv_into(a)
    far.sendall(NINES); near.recvfrom_into(m)
    far.sendall(NINES); near.recvmsg_into([m[:9], m[9:]])
    for i in range(t.storage_offset(), t.storage_offset() + 1024): s[i] = 9
    s[t.storage_offset() : t.storage_offset() + 1024].fill_(9)
""")

VIEWS = _lines("""
    copy.copy(t)
    np.asarray(t)
    np.asarray(a)[2:].T
    np.atleast_2d(t)
    np.zeros_like(t)
    np.empty_like(a)
    np.shape(t)
    np.ascontiguousarray(t)
    np.from_dlpack(t)
    np.frombuffer(a, np.uint8)
    np.array(a, copy=False)
    memoryview(a)[3:].cast("c")
    torch.from_numpy(p)
    torch.to_dlpack(t)
    t.data_ptr(), s.data_ptr(), s[:4]
    t.view_as(t), t.type_as(t), t.expand_as(t)
""")

_START = '''
import array, base64, copy, ctypes, hashlib, io, json, multiprocessing, os, pathlib, pickle, socket, struct, sys, zlib
import numba, numpy as np, safetensors.torch, torch
import npusim, npusim.torch

npusim.torch.install("cuda")
NINES = bytes([9]) * 1024
path = pathlib.Path(sys.argv[1], "data")
near, far = socket.socketpair()
receiver, sender = multiprocessing.Pipe()

def total(x):
    result = 0
    for i in numba.prange(len(x)):
        result += x[i]
    return result

def fill(x):
    for i in numba.prange(len(x)):
        x[i] = 9

jitted_sum, jitted_parallel_sum = numba.njit(total), numba.njit(total, parallel=True)
jitted_fill, jitted_parallel_fill = numba.njit(fill), numba.njit(fill, parallel=True)

def attempt(way, schedule, direction, in_flight, waits, pinned=True):
    """The findings and the values when a way touches bytes 1024 to 2048 of a buffer."""
    with npusim.Simulation(schedule=schedule, on_finding="collect") as sim, path.open("w+b", 0) as raw:
        whole = (torch.arange(3072) % 61).to(torch.uint8)
        on_device = whole.cuda()[in_flight]
        whole = whole.pin_memory() if pinned else whole
        if direction == "download":
            whole[in_flight].copy_(on_device, non_blocking=True)
        else:
            on_device.copy_(whole[in_flight], non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        result = way(whole[1024:2048], raw)
        torch.cuda.synchronize()
        values = result.tolist() if hasattr(result, "tolist") else result, whole.tolist()
    findings = {(each.kind, each.sites[1].line) for each in sim.findings if each.kind != "hidden-sync"}
    return sorted(findings), repr(values)

def report(way, direction, schedules):
    everything = slice(None)
    _, expected = attempt(way, "timed", direction, everything, True, pinned=False)
    other = "upload" if direction == "download" else "download"
    situations = {
        **{f"racy, {each}": (each, direction, everything, False) for each in schedules},
        **{f"after the wait, {each}": (each, direction, everything, True) for each in schedules},
        "first byte": ("timed", direction, slice(0, 1025), False),
        "middle byte": ("timed", direction, slice(1501, 1502), False),
        "last byte": ("timed", direction, slice(2047, None), False),
        "bytes before": ("timed", "download", slice(0, 1024), False),
        "bytes after": ("timed", "download", slice(2048, None), False),
        "other direction": ("timed", other, everything, False),
    }
    outcomes = {name: attempt(way, *situation) for name, situation in situations.items()}
    return {name: (findings, values == expected) for name, (findings, values) in outcomes.items()}

reports = {}
'''
# Each is set only if the statement names it, so that one way's exposure does not help another.
_NAMES = {
    "a": "t.numpy()",
    "p": "np.asarray(t.numpy())",
    "m": "memoryview(t.numpy())",
    "s": "t.untyped_storage()",
    "address": "t.data_ptr()",
}


def program(schedules):
    """The source of a program that prints its reports as JSON, and the line of each way in it."""
    lines = _START.splitlines()
    line_of = {}
    for statement in (*READS, *WRITES, *VIEWS):
        used = re.findall(r"(?<![\w.\"])\w+", statement)
        lines += ["def way(t, raw):", "    r = None"]
        lines += [f"    {name} = {value}" for name, value in _NAMES.items() if name in used]
        lines.append(f"    {statement}")
        line_of[statement] = len(lines)
        direction = "upload" if statement in WRITES else "download"
        lines += ["    return r", f"reports[{statement!r}] = report(way, {direction!r}, {schedules!r})"]
    lines.append("print(json.dumps(reports))")
    return "\n".join(lines), line_of
