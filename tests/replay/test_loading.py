"""A snapshot is a pickle from elsewhere: whatever it holds, the answer is a result or one line of advice."""

import copy
import gzip
import os
import pickle
import random

import pytest

from npurt.support.errors import ConfigError
from npusim.replay import comparison, reader
from npusim.replay.loading import MAX_FILE_BYTES, load_snapshot
from npusim.replay.study import study
from tests.replay.recorder import parse, plain, record

GOOD = plain(record("streams", lines=60))
GOOD_BYTES = pickle.dumps(GOOD)


def refusal(tmp_path, content):
    path = tmp_path / "snapshot.pickle"
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    with pytest.raises(ConfigError) as caught:
        load_snapshot(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_loads(tmp_path, protocol):
    path = tmp_path / "snapshot.pickle"
    path.write_bytes(pickle.dumps(GOOD, protocol))
    assert len(load_snapshot(path).devices[0][1]) == len(GOOD["device_traces"][0])


def test_loading_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "mkdir', which was not loaded" in refusal(tmp_path, {**GOOD, "extra": Payload()})
    assert not (tmp_path / "ran").exists()


CASES = {
    "empty": (b"", "it is empty"),
    "truncated": (GOOD_BYTES[: len(GOOD_BYTES) // 2], "truncated or damaged; copy it again"),
    "compressed": (gzip.compress(GOOD_BYTES), "unpack it first"),
    "json": (b'{"segments": []}', "not a pickle"),
    "another pickle": ({"weights": [1.0]}, "has no 'segments'"),
    "no history": ({**GOOD, "device_traces": [[]]}, "_record_memory_history()"),
    "only frees": (
        {**GOOD, "device_traces": [[{"action": "free_completed", "addr": 0, "size": 1}] * 2]},
        "higher max_entries",
    ),
    "only segments": (GOOD["segments"], "without allocation history"),
    "wrong type": ({**GOOD, "device_traces": [[{"action": "alloc", "addr": "1", "size": 1}]]}, "'addr'"),
    "a huge memo index": (b"\x80\x04}r\xff\xff\xff\x7f.", "damaged"),
    "a huge string": (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "damaged"),
    "a key nested too deep to hash": (b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.", "snapshot.pickle is"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_file_says_what_to_do(tmp_path, case):
    content, message = CASES[case]
    assert message in refusal(tmp_path, content)


def test_missing_oversize_and_irregular_files(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_snapshot(tmp_path / "missing")
    with pytest.raises(ConfigError, match="not a regular file"):
        load_snapshot(tmp_path)
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigError, match="over the limit of 2 GiB"):
        load_snapshot(tmp_path / "huge")


def mangle(snapshot, chance):
    trace, segments = snapshot["device_traces"][0], snapshot["segments"]
    roll = chance.random()
    if roll < 0.2:
        start = chance.randrange(len(trace))
        del trace[start : start + chance.randint(1, 5)]
    elif roll < 0.35:
        trace.insert(chance.randrange(len(trace)), dict(chance.choice(trace)))
    elif roll < 0.4:
        segments.append(copy.copy(chance.choice(segments)))
    else:
        blocks = [block for segment in GOOD["segments"] for block in segment["blocks"]]
        records = chance.choice([trace, trace, segments, [snapshot["allocator_settings"]]])
        target = chance.choice(records)
        key = chance.choice(list(target))
        others = [each[key] for each in chance.choices(records, k=6) if key in each]
        odd = [
            None,
            -1,
            0,
            1,
            2**49,
            2**63,
            "oom",
            "segment_unmap",
            "segment_map",
            "small",
            True,
            blocks,
            0.5,
        ]
        target[key] = chance.choice(others + odd)


@pytest.mark.parametrize("name", ["pressure_streams", "expandable_pressure"])
def test_mangled_snapshots_are_refused_or_replayed(name, monkeypatch):
    monkeypatch.setattr(comparison, "SCAN_BUDGET", 0)
    source, chance, replayed = (
        pickle.dumps(plain(record(name, lines=150, max_entries=100))),
        random.Random(0),
        0,
    )
    for _ in range(int(os.environ.get("NPUSIM_FUZZ_ROUNDS", 80))):
        snapshot = pickle.loads(source)
        for _ in range(chance.randint(1, 4)):
            mangle(snapshot, chance)
        try:
            replayed += bool(study(parse(snapshot), settings=["expandable_segments:True"]).trials)
        except (reader.Unreadable, ConfigError) as error:
            assert "\n" not in str(error)
    assert replayed > 20
