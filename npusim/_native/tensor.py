"""`npusim.Tensor`. Its methods are the functions of the modules beside this one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, final, overload

from npurt import HOST, current_runtime
from npusim._layout import MemoryFormat, Shape, dtypes, is_contiguous, like, strided
from npusim._native import (
    arithmetic,
    copies,
    indexing,
    interop,
    matmul,
    npu,
    printing,
    quantized,
    reductions,
    views,
)
from npusim._native import names as naming
from npusim._native.arguments import Sizes, check_tensor
from npusim._native.arithmetic import in_place, infix
from npusim._native.operators import allocate, materialized
from npusim._native.quantizer import qscheme
from npusim._native.traits import Dim, Traits, device_of, dim_of, marked, names_of, traits_of
from npusim._simulation import devices
from npusim._simulation.devices import META, DeviceLike
from npusim._simulation.streams import Stream
from npusim._tensors.storage import Array, Storage, View


class Size(tuple[int, ...]):
    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: SupportsIndex | slice) -> int | Size:
        return Size(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)

    def __repr__(self) -> str:
        return f"npusim.Size({list(self)})"


class UntypedStorage:
    """What `Tensor.untyped_storage()` tells of the memory that views share."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def data_ptr(self) -> int:
        self._storage.runtime.memory.note_placement_observed()
        return self._storage.address

    def nbytes(self) -> int:
        return self._storage.nbytes

    size = __len__ = nbytes


def _cast_to(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    return lambda self, memory_format=None: copies.to(self, dtype, memory_format=memory_format)


def _new_by(factory: str) -> Callable[..., Tensor]:
    """A `new_` method: a factory whose dtype and device default to the tensor's."""

    def method(self: Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        from npusim._native import factories  # It imports this module.

        options |= {"dtype": dtype or self.dtype, "device": self.device if device is None else device}
        made: Tensor = getattr(factories, factory)(*args, **options)
        return made

    return method


@final
class Tensor(View):
    """A strided view of memory on a device or on the host, that behaves as a `torch.Tensor` does.

    Make one with `empty`, `tensor`, `from_numpy` or another factory. Work on a device tensor is a task on the
    current stream of its device, and work on a pinned one is checked against the tasks that use it.
    """

    traits: Traits | None = None

    __array_priority__ = 1000  # So that `array + tensor` comes here.

    # Shape, dtype and device.

    @property
    def shape(self) -> Size:
        return Size(self.layout.shape)

    @property
    def dtype(self) -> dtypes.dtype:
        return self.layout.dtype

    @property
    def device(self) -> devices.device:
        return devices.describe(device_of(self))

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def itemsize(self) -> int:
        return self.layout.itemsize

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def is_cpu(self) -> bool:
        return device_of(self) == HOST

    @property
    def is_npu(self) -> bool:
        return self.storage.device != HOST

    @property
    def is_cuda(self) -> bool:
        """As `is_npu`: there is one kind of device, whatever the profile."""
        return self.is_npu

    @property
    def is_meta(self) -> bool:
        return device_of(self) == META

    @property
    def is_quantized(self) -> bool:
        return self.layout.dtype.is_quantized

    @property
    def requires_grad(self) -> bool:
        return False

    def size(self, dim: Dim | None = None) -> Any:
        return self.shape if dim is None else self.layout.shape[self._existing(dim)]

    def stride(self, dim: Dim | None = None) -> Any:
        return self.layout.strides if dim is None else self.layout.strides[self._existing(dim)]

    def _existing(self, dim: Dim) -> int:
        if not self.layout.shape:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return dim_of(self, dim)

    def dim(self) -> int:
        return len(self.layout.shape)

    def numel(self) -> int:
        return self.layout.numel

    nelement = numel

    def element_size(self) -> int:
        return self.layout.itemsize

    def storage_offset(self) -> int:
        return self.offset

    def untyped_storage(self) -> UntypedStorage:
        return UntypedStorage(self.storage)

    def data_ptr(self) -> int:
        """The address of the first element: a simulated one, for device and pinned memory."""
        start = self.untyped_storage().data_ptr()
        return self.address if start and self.layout.numel else 0

    def get_device(self) -> int:
        return self.storage.device

    def is_contiguous(self, memory_format: MemoryFormat = MemoryFormat.CONTIGUOUS) -> bool:
        return is_contiguous(self.layout, memory_format)

    def is_pinned(self) -> bool:
        return self.storage.pinned

    def is_floating_point(self) -> bool:
        return self.layout.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.layout.dtype.is_complex

    def is_conj(self) -> bool:
        return self.layout.conj

    def is_neg(self) -> bool:
        return self.layout.neg

    def _is_zerotensor(self) -> bool:
        return traits_of(self).zero

    def __len__(self) -> int:
        if not self.layout.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.layout.shape[0]

    # Views.

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    _neg_view = views._neg_view
    as_strided = views.as_strided
    as_strided_ = views.as_strided_
    broadcast_to = views.expand
    chunk = views.chunk
    conj = views.conj
    detach = views.alias
    diagonal = views.diagonal
    expand = views.expand
    flatten = views.flatten
    movedim = views.movedim
    narrow = views.narrow
    permute = views.permute
    ravel = views.ravel
    reshape = views.reshape
    select = views.select
    squeeze = views.squeeze
    swapaxes = swapdims = views.transpose
    t = views.t
    transpose = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unfold = views.unfold
    unsqueeze = views.unsqueeze
    view = views.view
    real = property(views.real, lambda self, value: indexing.setitem(views.real(self), ..., value))
    imag = property(views.imag, lambda self, value: indexing.setitem(views.imag(self), ..., value))

    @property
    def data(self) -> Tensor:
        return views.alias(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        check_tensor(other, "data")
        self.rebind(other.storage, other.layout, other.offset)
        self.traits = other.traits

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Tensor:
        if self.ndim == 1:
            raise RuntimeError(
                "tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor."
            )
        return self.transpose(-2, -1) if self.ndim else self

    def split(self, split_size: Sizes, dim: Dim = 0) -> tuple[Tensor, ...]:
        return views.split(self, split_size, dim)

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.layout.shape:
            raise TypeError("iteration over a 0-d tensor")
        return map(self.__getitem__, range(len(self)))

    # Dimension names.

    names = property(names_of)

    def has_names(self) -> bool:
        return traits_of(self).names is not None

    def rename(self, *names: Any, **rename_map: str | None) -> Tensor:
        return views.alias(self).rename_(*names, **rename_map)

    def rename_(self, *names: Any, **rename_map: str | None) -> Tensor:
        return marked(self, names=naming.renamed(self.names, names, rename_map))

    def refine_names(self, *names: Any) -> Tensor:
        return marked(views.alias(self), names=naming.refined(self.names, names))

    # Copies.

    __deepcopy__ = copies.deep_copy
    clone = copies.clone
    contiguous = copies.contiguous
    copy_ = copies.copy_
    fill_ = copies.fill_
    new_empty = _new_by("empty")
    new_full = _new_by("full")
    new_ones = _new_by("ones")
    new_tensor = _new_by("tensor")
    new_zeros = _new_by("zeros")
    npu_dtype_cast = npu.npu_dtype_cast
    npu_format_cast = npu.npu_format_cast
    npu_format_cast_ = npu.npu_format_cast_
    pin_memory = copies.pin_memory
    resolve_conj = copies.resolve_conj
    resolve_neg = copies.resolve_neg
    to = copies.to
    zero_ = copies.zero_

    def cpu(self, memory_format: MemoryFormat | None = None) -> Tensor:
        return self.to(device="cpu", memory_format=memory_format)

    def npu(
        self,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        target = "npu" if device is None else device
        if devices.device(target).type != "npu":
            raise RuntimeError(f"Invalid device, must be npu device, not {device}")
        return self.to(device=target, non_blocking=non_blocking, memory_format=memory_format)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def record_stream(self, s: Stream) -> None:
        """Keep this tensor's block from reuse until the work that stream `s` has at the free is done."""
        if not isinstance(s, Stream):
            raise TypeError(f"record_stream() expected an npusim.Stream, not {type(s).__name__}")
        if self.storage.device == HOST:
            raise NotImplementedError(
                f"record_stream() needs a tensor on the device, not one on {self.device}"
            )
        if self.storage.allocation is not None:
            self.storage.runtime.memory.record_stream(self.storage.allocation, s.runtime_stream)

    def __copy__(self) -> Tensor:
        return views.alias(self)

    def __reduce__(self) -> tuple[Any, ...]:
        traits = Traits(names=traits_of(self).names, quantizer=traits_of(self).quantizer)
        if self.is_meta:
            carrier = None
        else:
            carrier = materialized(self).cpu().resolve_conj().resolve_neg().host_array(False, "pickling")
        return _restore, (carrier, self.layout.shape, self.stride(), self.dtype, traits, str(self.device))

    # Values on the host.

    __array__ = interop.to_array
    __dlpack__ = interop.to_dlpack
    __repr__ = printing.describe
    item = interop.item
    numpy = interop.numpy
    tolist = interop.tolist

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.is_cpu else (12, self.storage.device)  # kDLCPU, kDLExtDev

    def __bool__(self) -> bool:
        if self.layout.numel != 1:
            values = "more than one value" if self.layout.numel else "no values"
            raise RuntimeError(f"Boolean value of Tensor with {values} is ambiguous")
        return bool(self.item())

    def _scalar(self) -> Any:
        if self.layout.numel != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return self.item()

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.layout.numel != 1 or self.dtype.kind not in ("bool", "signed", "unsigned"):
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    def __format__(self, format_spec: str) -> str:
        if self.layout.shape or self.is_meta:
            return object.__format__(self, format_spec)
        return format(self.item(), format_spec)

    def __contains__(self, element: object) -> bool:
        return bool(self.eq(element).any())

    # Quantized tensors.

    dequantize = quantized.dequantize
    int_repr = quantized.int_repr

    def qscheme(self) -> qscheme:
        return quantized.quantizer_of(self).scheme

    def q_scale(self) -> float:
        return float(quantized.quantizer_of(self, per_channel=False).scales)

    def q_zero_point(self) -> int:
        return int(quantized.quantizer_of(self, per_channel=False).zero_points)

    def q_per_channel_scales(self) -> Tensor:
        return interop.wrap(Tensor, quantized.quantizer_of(self, per_channel=True).scales.copy())

    def q_per_channel_zero_points(self) -> Tensor:
        return interop.wrap(Tensor, quantized.quantizer_of(self, per_channel=True).zero_points.copy())

    def q_per_channel_axis(self) -> int | None:
        return quantized.quantizer_of(self, per_channel=True).axis

    # Arithmetic.

    add = arithmetic.add
    add_ = in_place(arithmetic.add)
    sub = arithmetic.sub
    sub_ = in_place(arithmetic.sub)
    mul = arithmetic.mul
    mul_ = in_place(arithmetic.mul)
    div = arithmetic.div
    div_ = in_place(arithmetic.div)
    floor_divide = arithmetic.floor_divide
    floor_divide_ = in_place(arithmetic.floor_divide)
    remainder = arithmetic.remainder
    remainder_ = in_place(arithmetic.remainder)
    pow = arithmetic.pow
    pow_ = in_place(arithmetic.pow)
    bitwise_and = arithmetic.bitwise_and
    bitwise_and_ = in_place(arithmetic.bitwise_and)
    bitwise_or = arithmetic.bitwise_or
    bitwise_or_ = in_place(arithmetic.bitwise_or)
    bitwise_xor = arithmetic.bitwise_xor
    bitwise_xor_ = in_place(arithmetic.bitwise_xor)
    bitwise_not = arithmetic.bitwise_not
    bitwise_not_ = in_place(arithmetic.bitwise_not)
    neg = arithmetic.neg
    neg_ = in_place(arithmetic.neg)
    abs = arithmetic.absolute
    abs_ = in_place(arithmetic.absolute)
    sqrt = arithmetic.sqrt
    sqrt_ = in_place(arithmetic.sqrt)
    exp = arithmetic.exp
    exp_ = in_place(arithmetic.exp)
    relu = arithmetic.relu
    relu_ = in_place(arithmetic.relu)
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    eq = arithmetic.eq
    ne = arithmetic.ne
    lt = arithmetic.lt
    le = arithmetic.le
    gt = arithmetic.gt
    ge = arithmetic.ge

    __add__ = infix(add)
    __radd__ = infix(add)
    __iadd__ = infix(add_)
    __sub__ = infix(sub)
    __rsub__ = infix(sub, reflected=True)
    __isub__ = infix(sub_)
    __mul__ = infix(mul)
    __rmul__ = infix(mul)
    __imul__ = infix(mul_)
    __truediv__ = infix(div)
    __rtruediv__ = infix(div, reflected=True)
    __itruediv__ = infix(div_)
    __floordiv__ = infix(floor_divide)
    __rfloordiv__ = infix(floor_divide, reflected=True)
    __ifloordiv__ = infix(floor_divide_)
    __mod__ = infix(remainder)
    __rmod__ = infix(remainder, reflected=True)
    __imod__ = infix(remainder_)
    __pow__ = infix(pow)
    __rpow__ = infix(pow, reflected=True)
    __ipow__ = infix(pow_)
    __and__ = infix(bitwise_and)
    __rand__ = infix(bitwise_and)
    __iand__ = infix(bitwise_and_)
    __or__ = infix(bitwise_or)
    __ror__ = infix(bitwise_or)
    __ior__ = infix(bitwise_or_)
    __xor__ = infix(bitwise_xor)
    __rxor__ = infix(bitwise_xor)
    __ixor__ = infix(bitwise_xor_)
    __lt__ = infix(lt)
    __le__ = infix(le)
    __gt__ = infix(gt)
    __ge__ = infix(ge)
    __eq__ = infix(eq)  # type: ignore[assignment]
    __ne__ = infix(ne)  # type: ignore[assignment]
    __hash__ = View.__hash__
    __neg__ = neg
    __abs__ = abs
    __matmul__ = infix(matmul.product)
    __rmatmul__ = infix(matmul.product, reflected=True)

    def __invert__(self) -> Tensor:
        if self.dtype.is_floating_point or self.dtype.is_complex:
            raise TypeError("~ (operator.invert) is only implemented on integer and Boolean-type tensors")
        return self.bitwise_not()

    def __pos__(self) -> Tensor:
        return self

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    equal = reductions.equal
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    sum = reductions.sum
    bmm = matmul.bmm
    mm = matmul.mm
    matmul = matmul.product

    # These come last because their names hide built-in types.
    type = copies.type_
    bfloat16 = _cast_to(dtypes.bfloat16)
    byte = _cast_to(dtypes.uint8)
    cdouble = _cast_to(dtypes.complex128)
    cfloat = _cast_to(dtypes.complex64)
    char = _cast_to(dtypes.int8)
    double = _cast_to(dtypes.float64)
    half = _cast_to(dtypes.float16)
    long = _cast_to(dtypes.int64)
    short = _cast_to(dtypes.int16)
    bool = _cast_to(dtypes.bool)
    float = _cast_to(dtypes.float32)
    int = _cast_to(dtypes.int32)


def _restore(
    carrier: Array | None, shape: Shape, strides: Shape, dtype: dtypes.dtype, traits: Traits, device: str
) -> Tensor:
    runtime = current_runtime()
    layout = like(strided(shape, strides, dtype), dtype)
    result = allocate(Tensor, layout, devices.resolve(device, runtime), runtime)
    if carrier is not None:
        result.copy_(interop.wrap(Tensor, carrier, dtype))
    return marked(result, names=traits.names, quantizer=traits.quantizer)
