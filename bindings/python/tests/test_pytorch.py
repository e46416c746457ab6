"""Being a good guest of PyTorch: its memory, its streams, its allocators and its compiler."""

import pytest
from scripts import run_script

import kvferry

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


def halves(torch, *shape, device="cuda"):
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def image(torch, *shape, device="cuda"):
    return halves(torch, *shape, device=device).contiguous(memory_format=torch.channels_last)


def layers_of(torch, name):
    """One layer on fresh inputs, by kvferry and by PyTorch."""
    functional = torch.nn.functional
    weights = image(torch, 128, 128, 3, 3)
    host = torch.empty(64, 1 << 16, dtype=torch.bfloat16, pin_memory=True)
    pool = kvferry.Pool(host, "block dim")

    def offload(fresh):
        kvferry.transfer(kvferry.Pool(fresh, "block dim"), pool, range(64), range(64))

    return {
        "attention": (
            lambda: [halves(torch, 1, 32, 2048, 128) for _ in range(3)],
            lambda *qkv: kvferry.attention(*qkv, causal=True),
            lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        ),
        "conv2d": (
            lambda: [halves(torch, 16, 56, 56, 128).permute(0, 3, 1, 2)],
            lambda x: kvferry.conv2d(x, weights, padding=1),
            lambda x: functional.conv2d(x, weights, padding=1),
        ),
        "transfer": (
            lambda: [halves(torch, 64, 1 << 16)],
            offload,
            lambda fresh: host.copy_(fresh, non_blocking=True),
        ),
    }[name]


@pytest.mark.parametrize("in_graphs", [False, True])
@pytest.mark.parametrize("name", ["attention", "conv2d", "transfer"])
def test_peak_memory_is_pytorchs_own(torch, gpu, name, in_graphs):
    make, ours, theirs = layers_of(torch, name)

    def peak(layer):
        layer(*make())
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, pool = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle()
        graphs = [torch.cuda.CUDAGraph() for _ in range(4 if in_graphs else 0)]
        for graph in graphs:
            with torch.cuda.graph(graph, pool):
                for _ in range(20):
                    layer(*make())
        if not in_graphs:
            gpu.stall()
            for _ in range(80):
                layer(*make())
        return torch.cuda.max_memory_reserved() - before

    peaks = peak(theirs), peak(ours)
    print(f"{name}, graphs {in_graphs}: {peaks[1] >> 20} MiB beside {peaks[0] >> 20}")
    assert peaks[1] <= 1.1 * peaks[0]


@pytest.mark.parametrize("form", ["current", "object", "handle"])
def test_inputs_may_be_dropped_in_flight_on_any_stream(torch, gpu, form):
    inputs = [halves(torch, 1, 4, 256, 64) for _ in range(3)]
    x, w, rows = image(torch, 2, 64, 8, 8), image(torch, 64, 64, 3, 3), halves(torch, 8, 4096)
    pinned, arrived = rows.cpu().pin_memory(), torch.zeros(2, 8, 4096, dtype=rows.dtype).cuda()
    expected = [kvferry.attention(*inputs), kvferry.conv2d(x, w), torch.stack([rows, rows])]
    targets = [kvferry.Pool(each, "block dim") for each in arrived]
    kvferry.transfer(*targets, [0], [0])
    shapes, side = [each.shape for each in (*inputs, x, w, rows)], gpu.stream()
    junk = [torch.zeros(shape, dtype=rows.dtype, device="cuda") for shape in shapes]

    gpu.stall(side)
    stream = {"current": None, "object": side, "handle": side.cuda_stream}[form]
    with torch.cuda.stream(side if form == "current" else None):
        results = [kvferry.attention(*inputs, stream=stream), kvferry.conv2d(x, w, stream=stream)]
        for source, target in zip((rows, pinned), targets, strict=True):
            pool = kvferry.Pool(source, "block dim")
            kvferry.transfer(pool, target, range(8), range(8), stream=stream)
    del inputs, x, w, rows, pinned, source, pool
    junk = [torch.zeros(shape, dtype=arrived.dtype, device="cuda") for shape in shapes * 4]
    junk += [torch.zeros(8, 4096, dtype=arrived.dtype, pin_memory=True) for _ in range(4)]
    side.synchronize()
    assert all(map(torch.equal, [*results, arrived], expected))


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_every_allocator_eagerly_and_under_capture(torch, allocator):
    run_script(
        """
        import warnings, torch, kvferry
        warnings.simplefilter("error")
        source = torch.randn(8, 4, 256, 64, dtype=torch.float16, device="cuda")
        host = torch.zeros(8, 4, 256, 64, dtype=torch.float16, pin_memory=True)
        cpu = kvferry.Pool(host, "block head token dim")

        def step():
            q, flipped = source * 2, torch.empty_like(source)
            x = kvferry.attention(q, q, q, causal=True)
            weights = q[0, 0, :64, :, None, None]
            x = kvferry.conv2d(x.permute(0, 3, 1, 2), weights).permute(0, 2, 3, 1)
            pools = [kvferry.Pool(each, "block head token dim") for each in (x, flipped)]
            kvferry.transfer(*pools, torch.arange(7, -1, -1, device="cuda"), range(8))
            for route, first in (("copy_engine", 0), ("staged", 3), ("kernel", 5)):
                kvferry.transfer(pools[1], cpu, range(first, 8), range(first, 8), route=route)
            return x

        expected = step().flip(0).cpu()
        assert host.equal(expected) and expected.isfinite().all()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        host.zero_()
        graph.replay()
        torch.cuda.synchronize()
        assert host.equal(expected)

        # With expandable segments, this leaves holes between evenly spaced layers.
        like = {"dtype": torch.uint8, "device": "cuda"}
        layers = [torch.full((1280, 1 << 16), n, **like) for n in range(7)][::2]
        pool = kvferry.Pool(layers, "block dim")
        stored = kvferry.Pool.like(pool, blocks=32)
        torch.cuda.empty_cache()
        for route in ("auto", "copy_engine"):
            kvferry.transfer(pool, stored, range(0, 1280, 40), range(32), route=route).wait()
        blocks = torch.from_dlpack(stored.buffer).view(32, 4, -1)
        assert blocks.eq(torch.arange(0, 7, 2)[:, None]).all()
        """,
        PYTORCH_CUDA_ALLOC_CONF=allocator,
    )


def model(torch, device):
    """A function that uses both operators in each of their forms, and a maker of its inputs."""

    def forward(q, k, x, w, starts):
        plain = kvferry.attention(q * 2, k, k, causal=True, window=(40, 0))
        packed = q.transpose(1, 2).flatten(0, 1)
        out, lse = kvferry.attention(
            packed,
            packed,
            packed,
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            max_seqlen_q=96,
            return_lse=True,
        )
        wide = kvferry.conv2d(x, w, stride=2, padding=(1, 2), out_dtype="float32")
        into = kvferry.conv2d(x, w, padding=1, relu=True, out=torch.empty_like(x))
        return plain + 1, out, lse, wide, into

    def inputs():
        tensors = [halves(torch, 2, heads, 96, 64, device=device) for heads in (4, 2)]
        images = [image(torch, *shape, device=device) for shape in ((2, 16, 9, 9), (16, 16, 3, 3))]
        return *tensors, *images, torch.tensor([0, 96, 192], dtype=torch.int32, device=device)

    return forward, inputs


def test_the_operators_trace_without_a_gpu():
    torch = pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    forward, inputs = model(torch, "meta")
    results = torch.compile(forward, fullgraph=True, backend="eager")(*inputs())
    shapes = [(2, 4, 96, 64), (192, 4, 64), (2, 4, 96), (2, 16, 5, 6), (2, 16, 9, 9)]
    assert [result.shape for result in results] == shapes and results[3].dtype == torch.float32


def test_compiling_survives_imports_by_other_threads():
    pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    run_script(
        """
        import gc, sys, types

        import kvferry  # First, so that it must find PyTorch later.
        import torch
        from test_pytorch import model
        from test_write import step_of

        forward, inputs = model(torch, "meta")
        src, dst, ids = torch.randn(4, 64), torch.zeros(4, 64), torch.tensor([1, 2])

        def move(x):
            pools = kvferry.Pool(x + 1, "block dim"), kvferry.Pool(dst, "block dim")
            kvferry.transfer(*pools, ids, [0, 3])
            return dst * 2

        operators = torch.compile(forward, fullgraph=True, backend="eager")
        write = torch.compile(
            step_of(torch, "cpu")[1], fullgraph=True, backend=lambda *_: lambda *_: [None]
        )
        transfer = torch.compile(move, backend="eager")

        # The collector interrupts any long walk, as a thread would, but repeatably.
        late = types.ModuleType("late")
        gc.callbacks.append(lambda *_: sys.modules.setdefault(f"late{len(sys.modules)}", late))
        assert operators(*inputs())[0].shape == (2, 4, 96, 64)
        write(torch.ones(1, 2, 64), torch.tensor([0]))
        assert transfer(src)[[0, 3]].equal(2 * (src[ids] + 1))
        gc.callbacks.pop()
        """
    )


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_gives_the_eager_result(torch, mode):
    forward, inputs = model(torch, "cuda")
    compiled = torch.compile(forward, fullgraph=True, mode=mode)
    for _ in range(4):
        arguments = inputs()
        assert all(map(torch.equal, compiled(*arguments), forward(*arguments)))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_the_operators_pass_opcheck(torch):
    import kvferry.ops  # noqa: F401

    ops, (q, k, x, w, _) = torch.ops.kvferry, model(torch, "cuda")[1]()
    mask, lengths = torch.rand(2, 96, 96, device="cuda") < 0.5, torch.tensor([9, 96], device="cuda")
    for op, arguments, keywords in [
        (ops.attention, (q, k, k), {}),
        (
            ops.attention,
            (q, k, k, mask, True, 0.1),
            {"key_lengths": lengths},
        ),
        (ops.attention_into, (torch.empty_like(q), True, q, k, k), {"window": [8, 8]}),
        (ops.attention_into, (torch.empty_like(q), False, q, k, k), {}),
        (ops.conv2d, (x, w), {}),
        (ops.conv2d, (x, w, w[:, 0, 0, 0].clone(), [2, 1], [1, 1]), {"out_dtype": torch.float32}),
        (ops.conv2d_into, (torch.empty_like(x), x, w), {"padding": [1, 1]}),
    ]:
        torch.library.opcheck(op.default, arguments, keywords)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
def test_a_float_mask_is_refused(torch, dtype):
    q = halves(torch, 2, 4, 70, 64)
    mask = torch.zeros(2, 70, 70, device="cuda").to(getattr(torch, dtype))
    with pytest.raises(TypeError, match=r"bias=.*\.bool\(\)"):
        kvferry.attention(q, q, q, mask)


def test_tables_of_any_strides_and_errors_that_name_their_argument(torch):
    q, pages = halves(torch, 3, 2, 1, 64), halves(torch, 12, 2, 16, 64)
    table = torch.randperm(12, device="cuda").view(3, 4)
    first = pages[table[:, 0]]
    paged = kvferry.attention(q, pages, pages, block_table=table[:, :1])
    assert paged.equal(kvferry.attention(q, first, first))
    with pytest.raises(kvferry.RangeError, match="block_table has 25769803776 entries"):
        kvferry.attention(q, pages, pages, block_table=table[:, :1].expand(3, 2**33))
    with pytest.raises(TypeError, match="v holds bf16, but must hold .* like k"):
        kvferry.attention(q, first.to(torch.float8_e4m3fn), first)


def test_autograd_learns_of_an_overwritten_output(torch):
    q, weight = halves(torch, 1, 2, 8, 64), torch.ones(64, device="cuda", requires_grad=True)
    saved = q.clone()
    loss = (weight * saved).sum()
    kvferry.attention(q, q, q, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cache_from_another_process_goes_to_shared_memory_registered_in_chunks(torch, tmp_path):
    (tmp_path / "child.py").write_text(
        """
from multiprocessing.shared_memory import SharedMemory
import torch, kvferry

def offload(cache, name):
    region, gpu = SharedMemory(name), kvferry.Pool(cache, "block dim")
    cpu = kvferry.Pool.like(gpu, buffer=region.buf)
    for chunk in torch.from_dlpack(cpu.buffer).view(-1).split(3 << 12):
        assert int(torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), chunk.nbytes, 0)) == 0
    work = kvferry.transfer(gpu, cpu, [3, 2, 1, 0], range(4))
    work.wait()
    assert "pinned" in str(work)
"""
    )
    run_script(f"""
        import sys, torch
        from multiprocessing.shared_memory import SharedMemory
        sys.path.append({str(tmp_path)!r})
        from child import offload

        cache, region = torch.randn(4, 2048, device="cuda"), SharedMemory(create=True, size=1 << 15)
        torch.cuda.synchronize()
        spawn = torch.multiprocessing.get_context("spawn")
        child = spawn.Process(target=offload, args=(cache, region.name))
        child.start()
        child.join()
        region.unlink()
        assert child.exitcode == 0 and bytes(region.buf) == cache.flip(0).cpu().numpy().tobytes()
    """)
