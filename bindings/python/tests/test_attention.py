"""kvferry.attention against PyTorch in float64."""

import itertools

import numpy as np
import pytest

import kvferry

both_paths = pytest.mark.parametrize("portable", [False, True])


def normal(torch, *shape, dtype="float16"):
    return torch.randn(*shape, device="cuda").to(getattr(torch, dtype))


def reference(q, k, v, visible, scale=None):
    """The output and the log-sum-exp, computed in the inputs' type."""
    k, v = (tensor.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for tensor in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible, -np.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


def assert_agrees(found, q, k, v, visible, scale=None):
    exact, sums = reference(q.double(), k.double(), v.double(), visible, scale)
    allowed = 2 * (reference(q, k, v, visible, scale)[0] - exact).abs().max()
    assert (found - exact).abs().max() <= allowed
    return sums


def assert_rounds_to(found, exact, roundoff):
    """The weights are rounded, and so is the result."""
    assert (found - exact).abs().max() <= 2 * roundoff * exact.abs().max()


def ahead(torch, queries, keys):
    """How far each key is after each query's own."""
    return torch.arange(keys).cuda() - torch.arange(keys - queries, keys).cuda()[:, None]


@both_paths
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("dim", [40, 128, 256])
def test_masks_on_views_of_one_projection(torch, dim, dtype, portable):
    fused = normal(torch, 2, 333, 8, dim, dtype=dtype).transpose(1, 2)
    q, k, v = fused[:, :4, :150], fused[:, 4:6], fused[:, 6:]
    offset, mask = ahead(torch, 150, 333), torch.rand(2, 150, 333, device="cuda") > 0.5
    for arguments, visible in [
        ({"scale": 0.2}, offset < 999),
        ({"causal": True}, offset <= 0),
        ({"causal": True, "top_left": True}, offset <= -183),
        ({"window": (20, 5)}, (offset >= -20) & (offset <= 5)),
        ({"window": (-1, 0)}, offset <= 0),
        ({"mask": mask}, mask[:, None]),
        ({"mask": torch.stack([mask, ~mask] * 2, 1)}, torch.stack([mask, ~mask] * 2, 1)),
        ({"mask": mask.byte(), "causal": True}, mask[:, None] & (offset <= 0)),
        ({"mask": mask[:1, None, :1]}, mask[:1, None, :1]),
    ]:
        out, sums = kvferry.attention(q, k, v, **arguments, return_lse=True, portable=portable)
        expected = assert_agrees(out, q, k, v, visible, arguments.get("scale"))
        assert (sums - expected).abs().max() < 1e-4


@both_paths
@pytest.mark.parametrize("on_gpu", [False, True])
def test_packed_queries_on_a_paged_cache(torch, on_gpu, portable):
    starts, lengths = [0, 70, 70, 200], [90, 5, 130]
    q, cache = normal(torch, 200, 4, 128), normal(torch, 2, 30, 16, 2, 128)
    table = torch.randperm(30)[:27].reshape(3, 9)
    given = [torch.tensor(starts).int().cuda(), torch.tensor(lengths).cuda(), table.int().cuda()]
    given = given if on_gpu else [starts, lengths, table.tolist()]
    names = dict(zip(["cu_seqlens_q", "key_lengths", "block_table"], given, strict=True))
    out = kvferry.attention(q, *cache.transpose(2, 3), causal=True, **names, portable=portable)
    for (start, end), length, pages in zip(itertools.pairwise(starts), lengths, table, strict=True):
        if end > start:
            k, v = cache[:, pages].flatten(1, 2)[:, :length].transpose(1, 2)
            found, asked = (tensor[start:end].transpose(0, 1) for tensor in (out, q))
            assert_agrees(found, asked, k, v, ahead(torch, end - start, length) <= 0)


def test_packed_and_padded_forms_agree(torch):
    q, k, v = normal(torch, 3, 2, 4, 100, 64)
    starts = {"cu_seqlens_q": [0, 60, 160], "cu_seqlens_k": [0, 60, 160]}

    def pack(tensor):
        return torch.cat([tensor[0, :, :60], tensor[1]], 1).transpose(0, 1)

    padded = kvferry.attention(q, k, v, **starts)
    assert not padded[0, :, 60:].any() and padded[1].any()
    assert kvferry.attention(pack(q), pack(k), pack(v), **starts).equal(pack(padded))
    one_row = torch.ones(2, 1, 100, dtype=bool, device="cuda")
    assert kvferry.attention(pack(q), pack(k), pack(v), one_row, **starts).equal(pack(padded))
    assert kvferry.attention(q, k, v, **starts, out=torch.zeros_like(pack(q))).equal(pack(padded))


def test_a_graph_reads_its_inputs_at_each_replay(torch):
    q, k, v = normal(torch, 3, 2, 4, 200, 128)
    mask, graph = torch.ones(2, 200, 200, dtype=bool, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kvferry.attention(q, k, v, mask, key_lengths=[200, 200])
    for _ in range(2):
        q.normal_()
        mask.bernoulli_()
        graph.replay()
        assert_agrees(out, q, k, v, mask[:, None])


@both_paths
@pytest.mark.parametrize("queries", [1, 40])
def test_a_cap_a_bias_and_sinks(torch, queries, portable):
    q, k = (normal(torch, 2, heads, n, 192) for heads, n in ((4, queries), (2, 700)))
    v, sinks, bias = normal(torch, 2, 2, 700, 128), normal(torch, 4) + 6, normal(torch, 4, 1, 700)
    bias[:, :, 100:300] = -np.inf
    for added in (None, bias, bias.float()[0, 0]):
        out = kvferry.attention(q, k, v, softcap=3, sinks=sinks, bias=added, portable=portable)
        keys, values = (each.double().repeat_interleave(2, 1) for each in (k, v))
        logits = 3 * (q.double() @ keys.mT / 192**0.5 / 3).tanh() + (0 if added is None else added)
        logits = torch.cat([logits, sinks.double()[:, None, None].expand(2, 4, queries, 1)], -1)
        assert_rounds_to(out, logits.softmax(-1)[..., :-1] @ values, 2**-11)


@both_paths
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("queries", [3, 40])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_fp8_cache_that_write_filled(torch, size, queries, dtype, portable):
    """Queries of any size in bf16 are scaled into f16's range."""
    cache = torch.zeros(20, 2, 16, 256, device="cuda").to(getattr(torch, dtype))
    k, v = normal(torch, 2, 300, 2, 128, dtype="bfloat16")
    scales = {"k_scale": torch.tensor([0.02, 0.05], device="cuda"), "v_scale": 0.03}
    kvferry.write(kvferry.Pool(cache, "block head token (kv dim)"), 0, k, v, range(300), **scales)
    q, scale = normal(torch, 1, 8, queries, 128, dtype="bfloat16") * size, 0.1 / size
    tables = {"block_table": [list(range(20))], "key_lengths": [300]}
    out = kvferry.attention(
        q, *cache.chunk(2, -1), scale=scale, **tables, **scales, portable=portable
    )
    k, v = cache.double().transpose(0, 1).flatten(1, 2)[None, :, :300].chunk(2, -1)
    k, v, visible = k * scales["k_scale"][:, None, None], v * 0.03, ahead(torch, queries, 300) < 999
    assert_rounds_to(out, reference(q.double(), k, v, visible, scale)[0], 2**-8)


@both_paths
def test_one_graph_serves_changing_batches_whatever_their_bounds(torch, portable):
    q, (k, v), out = (
        normal(torch, 300, 8, 128),
        normal(torch, 2, 5, 2, 900, 128),
        normal(torch, 300, 8, 128),
    )
    pages = [each.unflatten(2, (45, 20)).transpose(1, 2).flatten(0, 1) for each in (k, v)]
    starts, lengths = torch.zeros(6).int().cuda(), torch.zeros(5).int().cuda()
    table, graphs = torch.arange(225).view(5, 45).cuda(), []
    given = {"cu_seqlens_q": starts, "key_lengths": lengths, "block_table": table, "out": out}
    for bounds in ({}, {"max_seqlen_q": 1, "max_seqlen_k": 256}, {"max_seqlen_q": 64}):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            kvferry.attention(q, *pages, causal=True, **given, **bounds, portable=portable)
    for graph, (ends, keys) in itertools.product(
        graphs,
        [
            ([1, 2, 3, 4, 5], [900, 1, 300, 77, 513]),
            ([200, 201, 201, 209, 218], [700, 900, 5, 8, 9]),
        ],
    ):
        starts[1:], lengths[:], out[:] = torch.tensor(ends), torch.tensor(keys), np.nan
        graph.replay()
        assert not out[ends[-1] :].any()
        for at, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            found, asked = (each[start:end].transpose(0, 1) for each in (out, q))
            if end > start and keys[at] > 1:
                own = (each[at, :, : keys[at]] for each in (k, v))
                assert_agrees(found, asked, *own, ahead(torch, end - start, keys[at]) <= 0)


@pytest.mark.parametrize("queries", [1, 20])
def test_very_large_scores_in_bf16(torch, queries):
    q, k, v = (torch.full((1, 1, 600, 64), x).bfloat16().cuda() for x in (-7e4, 7e4, 1.0))
    assert (kvferry.attention(q[:, :, :queries], k, v) == 1).all()


def test_compiled_calls_take_every_feature(torch):
    q, (k, v) = normal(torch, 2, 4, 3, 64), normal(torch, 2, 2, 2, 300, 64).to(torch.float8_e4m3fn)
    extras = {
        "bias": normal(torch, 300),
        "sinks": normal(torch, 4),
        "k_scale": torch.ones(2).cuda(),
    }

    def call(q):
        options = {"softcap": 5.0, "v_scale": 2.0, "batch_invariant": True, "return_lse": True}
        return kvferry.attention(q, k, v[..., :32], **extras, **options)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), call(q), rtol=0, atol=0)


def test_bad_arguments(torch):
    q = normal(torch, 2, 4, 10, 64)
    for arguments, error, complaint in [
        ({"q": q.float()}, TypeError, "q holds f32"),
        ({"k": q.bfloat16()}, TypeError, "k holds bf16, but must hold f16"),
        ({"v": q.cpu()}, ValueError, "v is on the host, but must be on GPU 0"),
        ({"v": q[:, :, :9]}, ValueError, r"v has the shape \[2, 4, 9, 64\]"),
        ({"k": q[:, :3], "v": q[:, :3]}, ValueError, "multiple of the 3 KV heads"),
        ({"q": q.mT.contiguous().mT}, ValueError, "make it contiguous"),
        ({"q": q[0]}, ValueError, "needs cu_seqlens_q"),
        ({"mask": q[:, 0, :, :9] > 0}, ValueError, r"must have \[2, 10, 10\]"),
        ({"mask": q[:, 0, :, :10].float()}, TypeError, "must hold bools"),
        ({"cu_seqlens_q": [0, 8, 4]}, ValueError, "entry 2 of the query starts is 4"),
        ({"window": (-2, 0)}, ValueError, r"window\[0\] is -2"),
        ({"k_scale": 2.0}, ValueError, "k and v hold f16, not FP8"),
        ({"k": q.to(torch.float8_e4m3fn)}, TypeError, "v holds f16, but must hold .* like k"),
        ({"bias": q[0]}, ValueError, r"broadcasts to \[2, 4, 10, 10\]"),
        ({"sinks": q[0, 0, 0]}, ValueError, r"sinks has the shape \[64\], but must have \[4\]"),
        ({"out": q}, ValueError, "the output overlaps Q"),
    ]:
        with pytest.raises(error, match=complaint):
            kvferry.attention(**{"q": q, "k": q, "v": q, **arguments})


def test_host_arrays_are_refused():
    with pytest.raises(ValueError, match="q is on the host, but must be on a GPU"):
        kvferry.attention(*np.zeros((3, 1, 1, 1, 8), np.float16))


@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_reads_what_the_attention_before_it_wrote(torch, name, has_lengths):
    """The first call is long and leaves SMs idle, on which the second starts before it ends."""
    first, between = normal(torch, 1, 1, 512, 128), normal(torch, 1, 1, 512, 128)
    long = normal(torch, 1, 1, 32_768, 128)
    positive, keys = long.abs(), 256 if name == "mask" else 512
    operands = {"q": first, "k": long[:, :, :keys], "v": long[:, :, -keys:], name: between}
    if name == "mask":
        operands[name] = between.view(torch.uint8)
    if has_lengths:
        operands["key_lengths"] = torch.tensor([keys - 5], dtype=torch.int32, device="cuda")
    kvferry.attention(first, long, positive, out=between)
    torch.cuda.synchronize()
    expected, graph = kvferry.attention(**operands), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        between.zero_()
        kvferry.attention(first, long, positive, out=between)
        found = kvferry.attention(**operands)
    graph.replay()
    assert found.equal(expected)


@both_paths
@pytest.mark.parametrize("dim", [128, 576])
@pytest.mark.parametrize(("queries", "page"), [(1, 16), (40, 16), (40, 1), (200, 1)])
def test_a_sequence_with_wrong_tables_on_the_gpu_is_nan(torch, dim, queries, page, portable):
    k, q = normal(torch, 4, 1, page, dim), normal(torch, 3 * queries, 16, dim)
    right = {
        "cu_seqlens_q": torch.arange(4, device="cuda") * queries,
        "key_lengths": torch.full((3,), 1000, device="cuda"),
        "block_table": torch.randint(4, (3, 1024 // page), device="cuda"),
    }

    def attend(tables):
        return kvferry.attention(q, k, k[..., :512], causal=True, portable=portable, **tables)

    expected = attend(right)
    for name, index, value in [
        ("block_table", (2, 0), 4),
        ("block_table", (2, 999 // page), -1),
        ("key_lengths", 2, 1025),
        ("key_lengths", 2, -1),
        ("cu_seqlens_q", 3, 3 * queries + 1),
    ]:
        wrong = {**right, name: right[name].clone()}
        wrong[name][index] = value
        good, bad = attend(wrong).split(2 * queries)
        assert torch.allclose(good, expected[: 2 * queries], atol=0.01), (name, value)
        assert bad.isnan().all(), (name, value)


@both_paths
@pytest.mark.parametrize("has_mask", [False, True])
def test_every_page_of_a_long_table_is_checked_in_each_call(torch, has_mask, portable):
    k, q = normal(torch, 64, 1, 1, 64), normal(torch, 3, 2, 130, 64)
    table = torch.randint(64, (3, 5000), device="cuda", dtype=torch.int32)
    mask = normal(torch, 1, 130, 5000) > 0 if has_mask else None

    def attend():
        return kvferry.attention(q, k, k, block_table=table, mask=mask, portable=portable)

    expected = attend()
    assert expected.isfinite().all()
    for sequence, index in [(0, 0), (1, 2047), (2, 2048), (1, 4999)]:
        page = table[sequence, index].item()
        table[sequence, index] = 64
        found, others = attend(), [each for each in range(3) if each != sequence]
        assert found[sequence].isnan().all(), index
        assert found[others].equal(expected[others]), index
        table[sequence, index] = page
    assert attend().equal(expected)
