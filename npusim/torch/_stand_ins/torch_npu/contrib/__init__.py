"""Of `torch_npu.contrib`, only `transfer_to_npu` is simulated."""
