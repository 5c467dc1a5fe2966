"""The simulated device as a PyTorch backend: its registration, storages, transfers and generators."""
