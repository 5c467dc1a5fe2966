"""What both front ends do with tensors, written once: storages and views, copies, and launching kernels."""
