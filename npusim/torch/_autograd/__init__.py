"""Backward passes on the streams that CUDA would use."""
