"""Measure the gradient's norm on a side stream while the optimizer steps.

This is correct: with no loss scale to undo, a fused step only reads the gradient.
"""

import torch


def main() -> None:
    weight = torch.ones(64, device="cuda", requires_grad=True)
    optimizer = torch.optim.AdamW([weight], fused=True)
    weight.sum().backward()

    compute, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(compute)
    with torch.cuda.stream(side):
        norm = weight.grad.norm()
    optimizer.step()
    torch.cuda.synchronize()

    assert norm.item() == 8


if __name__ == "__main__":
    main()
