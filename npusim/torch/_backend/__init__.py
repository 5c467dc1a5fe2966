"""The simulated device as a PyTorch backend: its storages, pinned tensors, transfers and generators."""
