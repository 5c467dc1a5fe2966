"""Users store tokens. If one here stops replaying, restore its meaning or raise `tokens.VERSION`."""

import pytest
import trio

import npusim
from npusim.exploring import replay
from tests.exploring import kernel_programs
from tests.exploring.test_witnesses import refill


def two_streams():
    x = npusim.zeros(1, device="npu")
    npusim.synchronize()
    for value in (1, 2, 3):
        with npusim.stream(npusim.Stream()):
            x.fill_(value)
    npusim.synchronize()
    return x.item()


def polls():
    npusim.ones(1, device="npu")
    return [npusim.current_stream().query() for _ in range(3)]


def recycles():
    side, x = npusim.Stream(), npusim.empty(1024, device="npu")
    address = x.data_ptr()
    with npusim.stream(side):
        x.fill_(1)
    x.record_stream(side)
    del x
    return npusim.empty(1024, device="npu").data_ptr() == address


def kernels():
    order = []
    for name in "ab":
        with npusim.stream(npusim.Stream()):
            npusim.launch(lambda name=name: order.append(name))
    order.append("host")
    npusim.synchronize()
    return order


def fails():
    with npusim.fail_task(), npusim.stream(npusim.Stream()):
        npusim.ones(1, device="npu")
    try:
        return npusim.ones(1, device="npu").item()
    except npusim.TaskError:
        return "heard"


async def host_tasks():
    order = []

    async def note(name):
        order.append(name)
        with npusim.stream(npusim.Stream()):
            npusim.ones(1, device="npu")
            await npusim.wait(npusim.current_stream())
        order.append(name.upper())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(note, "a")
        nursery.start_soon(note, "b")
    return "".join(order)


@pytest.mark.parametrize(
    ("program", "token", "value"),
    [
        (refill, "1ddd4gpsoyaaaacaqbaaaq", 130020),
        (refill, "1p7hxqvnhbaciyjdxybabqk", 500010),
        (two_streams, "1d4k4f2fejaaaqc", 2.0),
        (two_streams, "1dqk4f2fejaaaacaab", 1.0),
        (polls, "1dvmgorlxaaaaqc", [False, True, True]),
        (polls, "1dsn32bvyvaabac", [False, False, True]),
        (recycles, "1dj5lupy6zaaaac", True),
        (kernels, "1d52kqohsvaaaac", ["a", "b", "host"]),
        (kernels, "1d64cqdhcxaaaqc", ["host", "b", "a"]),
        (fails, "1dt67ifvvyah7vs", "heard"),
        (host_tasks, "1dxl36oo6haaaqc", "abBA"),
        (host_tasks, "1dkl36oo6haaaacaab", "baAB"),
    ],
)
def test_a_stored_token_keeps_its_meaning(program, token, value):
    assert replay(program, token).value == value


# Version 1 made these tokens, each with the value or the printed words beside it.
@pytest.mark.parametrize(
    ("name", "token", "expected"),
    [
        ("pure_with_writes", "1durpng4nzaa", 123),
        ("pure_with_writes", "1dxjpng4nzaaaac", 213),
        ("pure_with_writes", "1da3rucikoaaaqc", 312),
        ("pure_with_writes", "1dhbpng4nzaabac", 132),
        ("pure_with_writes", "1dwtrucikoaaaacaab", 321),
        ("pure_with_writes", "1duvpng4nzaaaacaib", 231),
        ("pure_without_writes", "1dhdh2adswaa", [False, False]),
        ("pure_without_writes", "1dfxh2adswaaaac", [True, False]),
        ("pure_without_writes", "1dnth2adswaaaqc", [False, True]),
        ("pure_without_writes", "1dp7h2adswaaaacaab", [True, True]),
        ("printing", "1db5fo37yaaa", ["host", "a", "b", "c"]),
        ("printing", "1d4th5p454aaaac", ["a", "b", "c", "host"]),
        ("printing", "1ddbfo37yaaaaqc", ["host", "b", "a", "c"]),
        ("printing", "1d3e2xndiiaabac", ["host", "c", "a", "b"]),
        ("printing", "1dtjfo37yaaabqc", ["host", "a", "c", "b"]),
        ("printing", "1dnu2xndiiaaaqcaab", ["host", "c", "b", "a"]),
        ("printing", "1d4bfo37yaaaaqcaib", ["host", "b", "c", "a"]),
        ("appending_with_writes", "1dbkxg6alwaa", [0, 1, 2]),
        ("appending_with_writes", "1dwoxg6alwaaaqc", [1, 0, 2]),
        ("appending_with_writes", "1dsllhyh7aaabac", [2, 0, 1]),
        ("appending_with_writes", "1dggxg6alwaabqc", [0, 2, 1]),
        ("appending_with_writes", "1dohlhyh7aaaaqcaab", [2, 1, 0]),
        ("appending_with_writes", "1d7cxg6alwaaaqcaib", [1, 2, 0]),
        ("appending_beside_a_race", "1d74vjj6k5aa", ([1, 2], 12)),
        ("appending_beside_a_race", "1dfmvjj6k5aaaqc", ([1, 2], 21)),
        ("appending_beside_a_race", "1d5avjj6k5aabac", ([2, 1], 12)),
        ("appending_beside_a_race", "1dvuvjj6k5aaaqcaab", ([2, 1], 21)),
        ("appending_beside_a_race", "1dv5utcr3laaaacaab", ([1, 2], 21)),
        ("idle_and_appending_on_one_line", "1dynzonopvaa", ["a", "b", "c"]),
        ("idle_and_appending_on_one_line", "1dsjzonopvaaaqc", ["b", "a", "c"]),
        ("idle_and_appending_on_one_line", "1d5lkt5ncaaabac", ["c", "a", "b"]),
        ("idle_and_appending_on_one_line", "1dcbzonopvaabqc", ["a", "c", "b"]),
        ("idle_and_appending_on_one_line", "1dl3kt5ncaaaaqcaab", ["c", "b", "a"]),
        ("idle_and_appending_on_one_line", "1dsvzonopvaaaqcaib", ["b", "c", "a"]),
        ("every_sort", "1dnsdgijetaa", ["assigned", "partial"]),
        ("every_sort", "1d6wdgijetaaaqc", [None, "partial"]),
        ("every_sort", "1dwrbxf5h5aabqc", ["partial", "assigned"]),
        ("every_sort", "1d3nbxf5h5aaaqcaib", ["partial", None]),
        ("every_sort", "1dg4gbsskfaabacaab", ["partial", "assigned"]),
        ("every_sort", "1d7csgozqxaaaqcaqbaaaq", [None, "partial"]),
        ("every_sort", "1dr5bxf5h5aaaqcaibaaaq", ["partial", None]),
        ("many_steps", "1dxwxejyidaafqc", ("0123456789ab", 133340)),
        ("many_steps", "1djccmxrhjaaaqcaab", ("1023456789ab", 382172)),
        ("many_steps", "1dt7gwbesyaaaqcdab", ("0123457689ab", 250952)),
        ("many_steps", "1p4rchfaqoadi5v7hubmbro", ("0213579b468a", 216412)),
        ("many_steps", "1pxwnn6fhzadg3xwuobmbro", ("0213468a579b", 173792)),
        ("many_steps", "1pllltsyqzadg2zcfua4bro", ("1023579b468a", 382624)),
        ("many_pure_steps", "1d222rmlpdaafac", 132856),
        ("many_pure_steps", "1d662rmlpdaaaqcaib", 176594),
        ("many_pure_steps", "1dls2rmlpdaabacbab", 146030),
        ("many_pure_steps", "1pqlbwi32madr3dhoiauaqw", 261704),
        ("many_pure_steps", "1pbgt3leeoad5p3tnlambaw", 176776),
        ("many_pure_steps", "1pcwt3leeoacl3nmxubqbqw", 383528),
        ("many_pure_steps", "1pc2t3leeoacb2vah4bubqw", 519892),
        ("many_pure_steps", "1p5kt3leeoadg2zcfua4bqw", 147332),
        ("failing", "1dlwkqohsvaa", ["a", "heard"]),
        ("failing", "1dwmcqdhcxag4qeaib", ["heard"]),
    ],
)
def test_a_version_1_token_of_a_program_with_kernels_keeps_its_meaning(name, token, expected):
    outcome = replay(getattr(kernel_programs, name), token)
    assert (outcome.stdout.split() or outcome.value) == expected


def test_a_version_1_token_of_another_program_is_refused():
    with pytest.raises(npusim.ConfigError, match="no longer matches"):
        replay(kernel_programs.printing, "1d64cqdhcxaaaqc")


SCRIPT = """
import os, npusim
order=[]
for n in "ab":
    with npusim.stream(npusim.Stream()):
        npusim.launch(lambda: None)
        npusim.launch(lambda n=n: order.append(n))
npusim.synchronize()
print(order)
if order==["b","a"] : os._exit(7)
"""


@pytest.mark.parametrize(
    ("token", "status", "output"),
    [("1dqhr6uvxsaa", 0, "['a', 'b']\n"), ("1d74aaaaaaaaaqc", 7, "['b', 'a']\n")],
)
def test_the_command_replays_a_version_1_token(npusim_command, tmp_path, monkeypatch, token, status, output):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = npusim_command("run", "--replay", token, "script.py")
    assert (done.returncode, done.stdout) == (status, output)
