"""The bug corpus under `npusim run`. Its labels are model-labelled, from CUDA's and PyTorch's documented rules.

`buggy/NAME.py` holds one mistake, and its correction under `--fixed`. `clean/NAME.py` only looks suspicious.
"""

import json
import re
from pathlib import Path

import pytest

from tests.torch_api.workers import npusim_run

CORPUS = Path(__file__).parent
EXPECTED = json.loads((CORPUS / "expected.json").read_text())
CLEAN = sorted(path.stem for path in CORPUS.glob("clean/*.py"))

# How the lines that each finding must name begin: the earlier access, then the later.
LINES = {
    "backward_on_side_stream": ["loss.backward()", "updated = weight"],
    "checkpoint_thread_saves_early": ["staged = "],
    "cross_device_copy_side_reader": ["processed = inbox", "inbox.copy_"],
    "d2h_read_before_sync": ["scores_host = scores", "best = scores_host"],
    "d2h_read_through_array_view": ["counts_host.copy_", "log.append"],
    "d2h_then_strided_h2d": ["parked.copy_", "left = parked[:, :16]"],
    "dlpack_export_without_stream": ["frame = ", "brightness = "],
    "event_on_wrong_stream": ["params.copy_", "output = params"],
    "forked_writer_reads_early": ["staged = "],
    "host_mask_taken_for_a_wait": ["scores_host = ", "best = scores_host"],
    "kept_memoryview_sent_early": ["slot.copy_", "wire.write"],
    "kv_sender_thread_no_event": ["cache[page].add_", "sent.append"],
    "library_stager_overtakes_step": ["weight.add_"],
    "nan_to_int_cast": ["bins = values"],
    "npu_thread_syncs_own_stream": ["block = keys", "return block.cpu"],
    "overlapping_shift": ["history[:, 1:] ="],
    "pageable_d2h_blocks": ["history[step].copy_"],
    "pinned_block_reuse_via_alias": ["return payload.to", "block[header:] ="],
    "pinned_staging_overwrite": ["total += staging", "staging.copy_"],
    "prefetch_missing_record_stream": ["total += batch", "batch = batch_host"],
    "prefetch_missing_wait": ["weight = weight_host", "output = inputs_device"],
    "readinto_refills_staging": ["shard.copy_", "file.readinto"],
    "record_stream_memory_growth": ["chunk = torch.full"],
    "recycled_block_side_write": ["hidden = batch_device", "landing.copy_"],
    "stream_per_epoch_pools": ["batch = batch_host"],
    "unpack_hook_overtakes_offload": ["return tensor.detach", "return on_host"],
    "wait_before_record": ["shared.mul_", "output = shared"],
}
# Ascend refuses a move to channels-last, and pads 1 MiB into the large pool, past this program's budget.
# It also waits for a mask on the host, and PyTorch passes a stream through DLPack only for CUDA.
CUDA_ONLY = {
    "channels_last_flat_update",
    "dlpack_export_without_stream",
    "host_mask_taken_for_a_wait",
    "stream_per_epoch_pools",
}
NPU_ONLY = {"npu_thread_syncs_own_stream"}
# The later access is by a library's function that is a thread's or a process's target, below no line of the program.
LATER_IS_IN_A_LIBRARY = {
    "checkpoint_thread_saves_early",
    "forked_writer_reads_early",
    "library_stager_overtakes_step",
}
# Its correction still stages into pageable memory, which blocks.
RIGHTLY_GETS_ADVICE = {"library_stager_overtakes_step"}


def spelt(path, spelling, folder):
    """The program as it is, or rewritten for torch_npu."""
    if spelling == "cuda":
        return path
    source = re.sub("^import torch$", "import torch, torch_npu", path.read_text(), flags=re.MULTILINE)
    (folder / path.name).write_text(source.replace("cuda", "npu"))
    return folder / path.name


def in_both_spellings(names):
    left_out = {"cuda": NPU_ONLY, "npu": CUDA_ONLY}
    return [(name, each) for name in names for each in ("cuda", "npu") if name not in left_out[each]]


@pytest.mark.parametrize(("name", "spelling"), in_both_spellings(EXPECTED))
def test_a_bug_is_found_at_its_own_lines(name, spelling, tmp_path):
    expected, script = EXPECTED[name], spelt(CORPUS / "buggy" / f"{name}.py", spelling, tmp_path)
    outcome = npusim_run(spelling, *expected.get("options", []), script)
    assert outcome.status == expected["exit"], outcome.output
    if not expected["kinds"]:
        assert not outcome.findings("error") and "AssertionError" in outcome.output
        return
    source = script.read_text().splitlines()
    named = []
    for finding in outcome.findings():
        own_sites = [site for site in finding["sites"] if site["file"] == str(script)]
        assert own_sites == finding["sites"] or name in LATER_IS_IN_A_LIBRARY
        if finding["kind"] in expected["kinds"]:
            named.append([source[site["line"] - 1].strip() for site in own_sites])
    assert any(lines and all(map(str.startswith, lines, LINES[name])) for lines in named), outcome.output


@pytest.mark.parametrize(("name", "spelling"), in_both_spellings([*EXPECTED, *CLEAN]))
def test_a_correct_program_passes_under_every_schedule(name, spelling, tmp_path):
    script = spelt(CORPUS / ("clean" if name in CLEAN else "buggy") / f"{name}.py", spelling, tmp_path)
    options = EXPECTED.get(name, {}).get("options", [])
    for schedule in ("timed", "lazy", "eager", "random"):
        outcome = npusim_run(spelling, *options, "--schedule", schedule, script, "--fixed")
        # Ascend blocks on a pageable upload, and rightly gets advice where CUDA needs none.
        findings = outcome.findings(
            None if spelling == "cuda" and name not in RIGHTLY_GETS_ADVICE else "error"
        )
        assert (outcome.status, findings) == (0, []), f"{schedule}\n{outcome.output}"
