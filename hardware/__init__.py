"""Measurements of a real CUDA GPU, which npusim is held to. docs/hardware.md describes them."""
