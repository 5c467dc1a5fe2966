"""The native front end: `npusim.Tensor` and the functions on it, under PyTorch's names.

`tensor.py` assembles the class from the other modules. So that those need not import it, they make new
tensors with `type(input)` and recognise tensors as instances of `View`.
"""
