"""Download scores, and meanwhile pick out the valid features.

Mistake: indexing by a mask waits for the stream only if the mask is on the
device. This one is on the host, so the download may still be running.
"""

import sys

import torch


def main(fixed: bool) -> None:
    features = torch.arange(4096, dtype=torch.float32)
    is_valid = features % 2 == 0
    on_device = features.cuda()
    scores_host = (on_device * 3).to("cpu", non_blocking=True)
    valid = on_device[is_valid]
    if fixed:
        torch.cuda.current_stream().synchronize()
    best = scores_host.max().item()

    assert torch.equal(valid.cpu(), features[is_valid])
    assert best == 3 * 4095


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
