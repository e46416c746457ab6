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
        ({"mask": mask}, mask[:, None]),
        ({"mask": mask.half(), "causal": True}, mask[:, None] & (offset <= 0)),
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
        ({"mask": q[:, 0, :, :9]}, ValueError, r"must have \[2, 10, 10\]"),
        ({"mask": q[:, 0, :, :10].float()}, TypeError, "convert it to bool"),
        ({"cu_seqlens_q": [0, 8, 4]}, ValueError, "entry 2 of the query starts is 4"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] is -1"),
        ({"out": q}, ValueError, "the output overlaps Q"),
    ]:
        with pytest.raises(error, match=complaint):
            kvferry.attention(**{"q": q, "k": q, "v": q, **arguments})


def test_host_arrays_are_refused():
    with pytest.raises(ValueError, match="q is on the host, but must be on a GPU"):
        kvferry.attention(*np.zeros((3, 1, 1, 1, 8), np.float16))
