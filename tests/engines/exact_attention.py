"""A stand-in for `kvferry.attention`, exact in f32, which holds its caller to the kernel's limits.

With a GPU, each call also goes to the real kernel in bf16, whose result is checked. The model goes
on with the exact one, so rounding cannot change which experts or keys it chooses.
"""

import torch

import kvferry

_kernel = kvferry.attention


def _check_limits(q, k, v, mask, bias, sinks, out):
    for each in (q, k, v) if out is None else (q, k, v, out):
        assert each.dtype == q.dtype and len(each) == len(q) and each.stride(3) == 1
        steps = [each.stride(axis) for axis in range(3) if each.shape[axis] > 1]
        assert not any(step % 8 for step in (*steps, each.shape[3], each.storage_offset()))
    if mask is not None:
        assert (mask.dtype, mask.dim(), mask.shape[3]) == (torch.bool, 4, k.shape[2])
        assert mask.stride(3) == 1 or k.shape[2] == 1
    assert bias is None or bias.is_floating_point()
    assert sinks is None or (sinks.shape == q.shape[1:2] and sinks.is_contiguous())


def _exact(q, k, v, mask, causal, scale, bias, softcap, sinks):
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("bhqd,bhkd->bhqk", q.float(), k) * scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias.expand_as(scores)
    if mask is not None:
        scores = scores.where(mask.expand_as(scores), -torch.inf)
    queries, keys = scores.shape[2:]
    if causal:
        shown = scores.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        scores = scores.where(shown, -torch.inf)
    sink = scores.new_full((1,), -torch.inf) if sinks is None else sinks.float()
    logits = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], 3)
    lse = logits.logsumexp(3)
    weights = logits.softmax(3).where(lse[..., None] != -torch.inf, 0)
    return weights[..., :keys] @ v, lse


def _on_gpu(tensor, dtype=None):
    """With the same strides and offset, which the kernel must take."""
    if tensor is None:
        return None
    memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    memory = memory.to("cuda", dtype or tensor.dtype, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _check_kernel(q, k, v, mask, causal, scale, bias, softcap, sinks, out, return_lse):
    rounded = [each.bfloat16() for each in (q, k, v)]
    expected, lse = _exact(*rounded, mask, causal, scale, bias, softcap, sinks)
    found = _kernel(
        *(_on_gpu(each, torch.bfloat16) for each in (q, k, v)),
        *(_on_gpu(mask), causal, scale),
        bias=_on_gpu(bias),
        softcap=softcap,
        sinks=_on_gpu(sinks),
        out=_on_gpu(out, torch.bfloat16),
        return_lse=return_lse,
    )
    if return_lse:
        found, sums = found
        is_real = lse > -1e4
        torch.testing.assert_close(sums.to(lse.device)[is_real], lse[is_real], atol=0.02, rtol=1e-3)
        assert (sums.to(lse.device)[~is_real] <= -1e4).all()
    found = found.to(expected)
    assert found.isfinite().all()
    # A row that an additive mask hides is padding, and has lost its scores to rounding.
    is_compared = (lse > -1e4) | (lse == -torch.inf)
    # Rounding the weights, and then the result, each costs at most 2^-8 of the largest value.
    tolerance = 2**-6 * float(v.abs().max())
    torch.testing.assert_close(found[is_compared], expected[is_compared], atol=tolerance, rtol=0)


class ExactAttention:
    """`calls` has the query, mask, causal flag and bias of each call."""

    def __init__(self):
        self.calls = []

    @torch.compiler.disable
    def __call__(self, q, k, v, mask, causal, scale, *, bias, softcap, sinks, out, return_lse):
        _check_limits(q, k, v, mask, bias, sinks, out)
        self.calls.append({"q": q, "mask": mask, "causal": causal, "bias": bias})
        arguments = (q, k, v, mask, causal, scale, bias, softcap, sinks)
        with torch.autocast(q.device.type, enabled=False):
            if torch.cuda.is_available():
                with torch.no_grad():
                    _check_kernel(*arguments, out, return_lse)
            result, lse = _exact(*arguments)
        result = result.to(q.dtype) if out is None else out.copy_(result)
        return (result, lse) if return_lse else result
