"""Attention and conv2d are forward only, so a backward pass through either must fail."""

import pytest

import kvferry


def calls(torch):
    """Each takes a channels_last tensor of `[1, 8, 8, 8]`."""
    into = torch.zeros(1, 8, 8, 8, dtype=torch.half, device="cuda")
    w = into[0, :, :, :1, None].contiguous(memory_format=torch.channels_last) + 1
    q = torch.ones_like(into)
    return {
        "attention": lambda x: kvferry.attention(q, q, x.contiguous()),
        "attention into": lambda x: kvferry.attention(q, q, x.contiguous(), out=into.clone()),
        "log-sum-exp": lambda x: kvferry.attention(x.contiguous(), q, q, return_lse=True)[1],
        "attention's operator": lambda x: torch.ops.kvferry.attention(q, q, x.contiguous()),
        "conv2d": lambda x: kvferry.conv2d(x, w).relu_(),
        "conv2d into": lambda x: kvferry.conv2d(x, w, out=torch.empty_like(x)),
    }


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_forward_pass_works_and_the_backward_pass_raises(torch, is_compiled):
    import kvferry.ops  # noqa: F401

    x = torch.randn(1, 8, 8, 8, device="cuda").half().to(memory_format=torch.channels_last)
    for name, call in calls(torch).items():
        expected = call(x)
        assert not expected.requires_grad, name
        if is_compiled:
            call = torch.compile(call, backend="aot_eager", fullgraph=True)
        leaf = x.clone().requires_grad_()
        result = call(leaf)
        assert result.equal(expected), name
        with pytest.raises(RuntimeError, match="is forward only"):
            (leaf.sum() + result.sum()).backward()
