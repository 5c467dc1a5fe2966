"""The calls whose waits are measured, as source text. `operands.py` defines the names in them."""

from typing import NamedTuple


class Call(NamedTuple):
    source: str
    #: Runs before every trial, while the device is idle.
    setup: str = ""
    #: The value of PYTORCH_CUDA_ALLOC_CONF.
    allocator: str = ""

    @property
    def name(self) -> str:
        conditions = [f"after {self.setup}"] * bool(self.setup) + [self.allocator] * bool(self.allocator)
        return "  # ".join([self.source, *conditions])


def _each(lines: str) -> list[Call]:
    return [Call(line.strip()) for line in lines.strip().splitlines()]


SYNCHRONISING = _each("""
    pass
    torch.cuda.current_stream().synchronize()
    torch.cuda.default_stream().synchronize()
    torch.cuda.synchronize()
    torch.cuda.current_stream().record_event().synchronize()
    torch.cuda.current_stream().query()
    torch.cuda.mem_get_info()
    torch.cuda.memory_stats()
    torch.cuda.manual_seed(0)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
""")

INDEXING = _each("""
    x[mask]
    x[mask_cpu]
    x[ind]
    x[ind_cpu]
    x[ind_pinned]
    x[[0, 1]]
    x[i0]
    x[:i0]
    x[torch.tensor(1)]
    x[True]
    m[ind, ind]
    m[:, mask]
    x[mask] = 1.0
    x[mask] = y
    x[mask] = y_cpu
    x[mask] = x2[:2]
    x[mask] += 1
    x[mask_cpu] = 1.0
    x[mask_cpu] = y
    x[ind] = 1.0
    x[ind] = y
    x[ind] = y_cpu
    x[ind_cpu] = y
    x[0] = 1.0
    x[0] = y
    x[0] = y_cpu
    x[0] += 1
    x[0:1] = 1.0
    x[0:2] = 1.0
    x[0:2] = y_cpu
    x[0:2] = x_cpu[0:2]
    x[...] = 1.0
    y[...] = 1.0
    y[()] = 1.0
    m[0] = 1.0
    m[0] = y_cpu
    m[0, 0] = 1.0
    m[:, 0] = 1.0
    m[mask] = 1.0
    m[:, mask] = 1.0
    m[0, mask] = 1.0
    m[mask, 0] = 1.0
    m[mask, mask] = 1.0
    x.index_put_((ind,), x2[:3], accumulate=True)
    x.index_put_((mask,), y_cpu, accumulate=True)
    x.index_add(0, ind, x[:3])
    x.index_copy(0, ind, x[:3])
    x.index_select(0, ind)
    x.gather(0, ind)
    x.take(ind)
    x.put_(ind, x2[:3])
    x.scatter_reduce(0, ind, x[:3], 'amax')
    x.scatter_reduce(0, ind, x[:3], 'mean')
    x.scatter_reduce(0, ind, x[:3], 'sum')
    x.masked_select(mask)
    x.masked_scatter_(mask, x2)
""")

SCALARS = _each("""
    bool(y)
    y.item()
    x.tolist()
    repr(x)
    torch.any(y)
    x + y_cpu
    x.fill_(1.0)
    x.fill_(y)
    x.fill_(y_cpu)
    x_cpu.fill_(y)
    x.copy_(y_cpu)
    y.copy_(y_cpu)
    x.copy_(y_cpu, non_blocking=True)
    x.masked_fill(mask, 1.0)
    x.masked_fill(mask, y)
    x.masked_fill_(mask, y)
    x.masked_fill(mask, y_cpu)
    x.index_fill(0, ind, 1.0)
    x.index_fill(0, ind, y)
    x.index_fill_(0, ind, y)
    x.index_fill(0, ind, y_cpu)
    torch.where(mask, x, 0.0)
    torch.where(mask, 1.0, 0.0)
    torch.where(mask, x, y)
    torch.where(mask, x, y_cpu)
    torch.where(mask, y_cpu, x)
    torch.where(mask, x, y_cpu.double())
    torch.where(torch.tensor(True), x, x2)
    x.clamp(min=y)
    x.pow(y)
    torch.pow(2, x)
    x.lerp(x2, y)
    x.add(x2, alpha=y)
    torch._foreach_mul([x], y)
    torch._assert_async(y >= 0)
    torch.narrow(x, 0, i0, 1)
""")

FACTORIES = _each("""
    torch.tensor([1.0, 2.0], device='cuda')
    torch.tensor(1.0, device='cuda')
    torch.tensor([], device='cuda')
    torch.as_tensor(x_cpu.numpy(), device='cuda')
    x.new_tensor([1.0])
    torch.full((2,), 1.0, device='cuda')
    torch.full((2,), y, device='cuda')
    torch.arange(5, device='cuda')
    torch.scalar_tensor(1.0, device='cuda')
    torch.eye(4, device='cuda')
    torch.tril_indices(4, 4, device='cuda')
    torch.zeros(i0)
    torch.linspace(y, 1, 3)
    torch.randperm(20000, device='cuda')
    torch.randint_like(ind, i0 + 3)
    torch.multinomial(x, 1)
    torch.multinomial(x, 3, True)
    torch.normal(x, x2)
    torch.normal(x, 1.0)
    torch.bernoulli(x)
    torch.poisson(x)
    torch.distributions.Normal(x, x2)
    torch.distributions.Normal(x, x2, validate_args=False).sample()
""")

SEARCHING = [
    *_each("""
    x.nonzero()
    x[:0].nonzero()
    torch.where(mask)
    torch.nonzero_static(x, size=2)
    x.count_nonzero()
    torch.equal(x, x2)
    torch.equal(x, x)
    torch.equal(x, x.view(4))
    torch.equal(x[:0], x2[:0])
    torch.equal(x, m)
    torch.allclose(x, x2)
    x.unique()
    x.unique_consecutive()
    m.unique(dim=0)
    ind.bincount()
    x.histc(4)
    x.histc(4, 0, 1)
    F.one_hot(ind)
    F.one_hot(ind, num_classes=4)
    torch.repeat_interleave(x, 2)
    torch.repeat_interleave(x, 2, output_size=8)
    torch.repeat_interleave(x, rep)
    torch.repeat_interleave(x, rep, output_size=8)
    x.cumsum(0)
    torch.cummax(x, 0)
    torch.logcumsumexp(x, 0)
    x.sort()
    ramp(100000).sort()
    x.topk(2)
    ramp(100000).topk(100)
    x.median()
    x.nanmedian()
    m.median(0)
    x.kthvalue(2)
    torch.quantile(x, 0.5)
    torch.quantile(x, x2)
    torch.searchsorted(x, x2)
    torch.searchsorted(x, x2, sorter=order)
    torch.bucketize(x2, x)
    torch.isin(ramp(4), 1.0)
    torch.isin(ramp(4), ramp(11), assume_unique=True)
    torch.isin(1.0, ramp(9))
    torch.isin(1.0, ramp(10))
    torch.isin(ramp(4), ramp(100), assume_unique=True)
    torch.isin(ramp(4), ramp(100), invert=True)
    torch.mode(m)
    torch.mode(ramp(2048))
    torch.mode(ramp(2049))
    torch.mode(ramp(2 * 2048).view(2, -1))
    torch.mode(ramp(2 * 2049).view(2, -1))
    torch.mode(ramp(2 * 2049).view(2, -1), 0)
    torch.mode(ramp(2048) > 5)
    torch.mode(ramp(2049) > 5)
    torch.segment_reduce(x, 'sum', lengths=rep[:2])
    torch.segment_reduce(x, 'sum', lengths=rep[:2], unsafe=True)
    torch.segment_reduce(x, 'sum', offsets=order)
    torch.segment_reduce(x, 'sum', offsets=order, unsafe=True)
    """),
    # `isin` changes its method at about 10 * elements ** 0.145 test elements.
    *(
        Call(f"torch.isin(ramp({elements}), ramp({tests}))")
        for elements, middle in ((4, 12), (1000, 27), (100000, 53))
        for tests in (middle - 1, middle, middle + 1)
    ),
]

ALGEBRA = [
    *_each("""
    m @ m
    torch.dot(x, x2)
    torch.cov(m)
    torch.cdist(m, m)
    torch.fft.rfft(x)
    torch.special.i0(x)
    torch.lgamma(x)
    torch.digamma(x)
    torch.linalg.matrix_exp(m)
    torch.linalg.matrix_exp(m[:1, :1])
    torch.linalg.matrix_exp(m.expand(2, 4, 4))
    torch.linalg.matrix_sqrth(spd)
    torch.linalg.polar(m)
    torch.linalg.solve(spd, x)
    torch.linalg.solve_ex(spd, x)
    torch.linalg.solve_ex(spd, x, check_errors=True)
    torch.linalg.solve_triangular(spd, m, upper=True)
    torch.linalg.lstsq(spd, m)
    torch.cholesky_solve(m, spd)
    torch.cholesky_solve(m, spd_batch)
    torch.cholesky_inverse(spd[None])
    torch.fused_moving_avg_obs_fake_quant(x, on, on, *quantiser(1), 0.01, 0, 255, 0)
    torch.fused_moving_avg_obs_fake_quant(m, on, on, *quantiser(4), 0.01, 0, 255, 0, True)
    """),
    # The library that does the work depends on the size, and on whether there is a batch.
    *(
        Call(f"torch.{function}({matrix})")
        for function in (
            *("linalg.inv", "linalg.inv_ex", "linalg.cholesky", "linalg.cholesky_ex", "cholesky_inverse"),
            *("linalg.lu_factor", "linalg.lu_factor_ex", "linalg.ldl_factor_ex", "linalg.det", "linalg.qr"),
            *("linalg.eigh", "linalg.eigvalsh", "linalg.eig", "linalg.svd", "linalg.svdvals", "linalg.pinv"),
        )
        for matrix in ("spd", "spd_batch", "spd_large")
    ),
    *(
        Call(f"torch.linalg.{function}_ex(spd, check_errors=True)")
        for function in ("inv", "cholesky", "lu_factor", "ldl_factor")
    ),
    *(
        Call(f"torch._grouped_mm({left}.{dtype}(), groups.{dtype}(){offsets})")
        for dtype in ("float", "half", "bfloat16")
        for left, offsets in (("rows", ", offs"), ("groups", ""))
    ),
]

TRAINING = [
    *_each("""
    F.ctc_loss(log_probs, ind[None, 1:], [5], [2])
    F.cross_entropy(m, order)
    F.cross_entropy(m, order, label_smoothing=0.1)
    F.cross_entropy(m, order, weight=x, label_smoothing=0.1)
    F.binary_cross_entropy(x, x2)
    F.embedding(ind, w).sum().backward()
    F.embedding(ind.repeat(2000), w).sum().backward()
    F.embedding(ind, m.clone(), max_norm=1.0)
    F.embedding_bag(ind, w, ind[:1]).sum().backward()
    F.conv2d(m[None, None], w[None, None]).sum().backward()
    F.batch_norm(w, x, x2, training=True).sum().backward()
    F.layer_norm(w, (4,)).sum().backward()
    F.scaled_dot_product_attention(*[w[None, None]] * 3).sum().backward()
    F.interpolate(w[None, None], scale_factor=2, mode='bilinear').sum().backward()
    F.dropout(w, 0.5).sum().backward()
    w.max().backward()
    w.amax().backward()
    w.prod().backward()
    w.cumprod(0).sum().backward()
    w[ind].sum().backward()
    pack_padded_sequence(m[..., None], torch.tensor([4, 3, 2, 1]))
    pack_padded_sequence(m[..., None], torch.tensor([3, 4, 2, 1]), enforce_sorted=False)
    scaler.scale(w.sum()).backward()
    scaler.scale(w.sum()).backward(); scaler.step(adam_fused); scaler.update()
    """),
    *(
        Call(source, setup="w.sum().backward()")
        for source in (
            "torch.nn.utils.clip_grad_norm_([w], 1.0)",
            "torch.nn.utils.clip_grad_norm_([w], 1.0, error_if_nonfinite=True)",
            *(f"{optimizer}.step()" for optimizer in ("adam", "adam_fused", "adam_capturable", "sgd_fused")),
        )
    ),
    Call("scaler.step(adam); scaler.update()", setup="scaler.scale(w.sum()).backward()"),
    Call("scaler.get_scale()", setup="scaler.scale(y)"),
]

COPIES = [
    *(
        Call(f"{destination}.copy_({source}{option})")
        for host, device in (
            *(("x_cpu", "x"), ("x_pinned", "x"), ("x_pinned[:0]", "x[:0]")),
            *(("m_pinned[:, 0]", "x"), ("x_pinned", "m[:, 0]"), ("m_pinned.T", "m.T"), ("m_pinned.T", "m")),
            *(("x_pinned", "x.double()"), ("x_cpu", "x.double()")),
        )
        for destination, source in ((device, host), (host, device))
        for option in ("", ", non_blocking=True")
    ),
    *_each("""
    m.copy_(x_pinned, non_blocking=True)
    m_pinned.copy_(x, non_blocking=True)
    x.cpu()
    x.to('cpu', non_blocking=True)
    x.to('cpu', torch.half, non_blocking=True)
    x_cpu.cuda()
    x_cpu.cuda(non_blocking=True)
    x_pinned.to('cuda', torch.half, non_blocking=True)
    x_pinned.copy_(m_pinned[0])
    x.copy_(x2)
    m.T.contiguous()
    x.half()
    """),
    # The driver stages a pageable upload in a buffer of limited size.
    *(
        Call("device.copy_(host, non_blocking=True)", f"host = kibibytes({size}); device = host.cuda()")
        for size in (64, 1024, 2048, 2049, 65536)
    ),
    *(
        Call(
            f"for _ in range({count}): device.copy_(host, non_blocking=True)",
            f"host = kibibytes({size}); device = host.cuda()",
        )
        for size, counts in {4: [100], 64: [8, 16, 32, 64], 65: [2, 3], 256: [2, 3], 1024: [2, 3]}.items()
        for count in counts
    ),
]

_EMPTY = "torch.cuda.empty_cache()"
_ALLOCATE = "torch.empty(2**24, device='cuda')"
_PIN = "torch.empty(2**22, pin_memory=True)"
MEMORY = [
    *(
        Call(source, setup, allocator)
        for allocator in ("", "expandable_segments:True")
        for source, setup in (
            (_ALLOCATE, _EMPTY),
            (_EMPTY, _EMPTY),
            (_EMPTY, _ALLOCATE),
            (_EMPTY, f"with torch.cuda.stream(torch.cuda.default_stream()): {_ALLOCATE}"),
            (_EMPTY, f"{_EMPTY}; kept = {_ALLOCATE}; {_ALLOCATE}"),
            ("del block", f"block = {_ALLOCATE}"),
            (
                f"del block; {_EMPTY}",
                f"block = {_ALLOCATE}; block.record_stream(torch.cuda.default_stream())",
            ),
        )
    ),
    Call(
        "torch.cuda.cudart().cudaHostRegister(kept[-1].data_ptr(), 2**22, 0)", "kept.append(kibibytes(4096))"
    ),
    # `kept` holds every block, so each trial pins new memory.
    Call(f"kept.append({_PIN})"),
    Call("kept.append(x_cpu.pin_memory())"),
    Call("del block", setup=f"block = {_PIN}"),
    Call("torch._C._host_emptyCache()", setup=_PIN),
]

CALLS = [*SYNCHRONISING, *INDEXING, *SCALARS, *FACTORIES, *SEARCHING, *ALGEBRA, *TRAINING, *COPIES, *MEMORY]
