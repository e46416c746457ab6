"""kvferry.conv2d against PyTorch in float64, on small integers, whose sums are exact."""

import numpy as np
import pytest

import kvferry


def integers(torch, *shape, dtype="float16"):
    tensor = torch.randint(-2, 3, shape, device="cuda").to(getattr(torch, dtype))
    return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor


def reference(torch, *tensors, **arguments):
    return torch.conv2d(*(tensor.double().cpu() for tensor in tensors), **arguments).cuda()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("x", "w", "arguments"),
    [
        ((2, 64, 20, 17), (96, 64, 3, 3), {"padding": 1}),
        ((1, 3, 40, 40), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 96, 15, 15), (96, 1, 7, 7), {"padding": 3, "groups": 96}),
        ((2, 128, 14, 14), (128, 4, 3, 3), {"stride": 2, "padding": 1, "groups": 32}),
        ((1, 128, 9, 9), (256, 64, 3, 3), {"groups": 2}),
        ((3, 256, 9, 9), (40, 256, 1, 1), {}),
        ((1, 24, 15, 22), (7, 24, 2, 4), {"stride": (3, 1), "padding": (0, 2), "dilation": (1, 3)}),
    ],
)
def test_agrees_with_pytorch(torch, x, w, arguments, dtype, portable):
    x, w, bias = (integers(torch, *shape, dtype=dtype) for shape in (x, w, w[:1]))
    expected = reference(torch, x, w, bias, **arguments)
    y = kvferry.conv2d(x, torch.nn.Parameter(w), bias, **arguments, portable=portable)
    assert y.equal(expected.to(x.dtype)) and y.is_contiguous(memory_format=torch.channels_last)
    wide = {"out_dtype": torch.float32, "relu": True, "portable": portable}
    assert kvferry.conv2d(x, w, bias.float(), **arguments, **wide).equal(expected.relu().float())


@pytest.mark.parametrize("portable", [False, True])
def test_a_graph_of_layers_writes_into_a_slice(torch, portable):
    """Each layer may start before the one whose output it reads has ended."""
    x, whole = integers(torch, 1, 128, 16, 16), integers(torch, 1, 160, 16, 16)
    w = torch.zeros_like(integers(torch, 128, 128, 3, 3))
    w[:, :, 1, 1] = torch.eye(128).roll(1, 0)
    expected, graph = whole.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for out in [None] * 9 + [whole[:, 16:144]]:
            y = kvferry.conv2d(y, w, padding=1, out=out, portable=portable)
    for _ in range(3):
        expected[:, 16:144] = x.normal_().roll(10, 1)
        graph.replay()
        assert whole.equal(expected)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("seen", [1, 3, 4, 8, 16, 64, 72])
def test_a_nan_stays_in_its_group(torch, seen, portable):
    x, w = integers(torch, 1, 8 * seen, 6, 6), integers(torch, 8 * seen, seen, 3, 3)
    expected = reference(torch, x, w, groups=8).half()
    x[:, 3 * seen : 4 * seen] = expected[:, 3 * seen : 4 * seen] = torch.nan
    y = kvferry.conv2d(x, w, groups=8, portable=portable)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_compiled_groups(torch):
    x, w = integers(torch, 1, 16, 6, 6), integers(torch, 16, 1, 3, 3)
    compiled = torch.compile(kvferry.conv2d, fullgraph=True, backend="aot_eager")
    assert compiled(x, w, groups=16).equal(reference(torch, x, w, groups=16).half())


def test_bad_arguments(torch):
    x, w = integers(torch, 1, 8, 4, 4), integers(torch, 8, 8, 3, 3)
    for arguments, error, complaint in [
        ({"x": x.contiguous()}, ValueError, "axis 1 of x .*memory_format=torch.channels_last"),
        ({"w": w.contiguous()}, ValueError, "axis 1 of w"),
        ({"w": integers(torch, 8, 9, 3, 3)}, ValueError, "channels is 9, but must be 8"),
        ({"w": integers(torch, 8, 8, 5, 3)}, ValueError, "must fit the padded input, is 5"),
        ({"x": x.float()}, TypeError, "x holds f32"),
        ({"groups": 3}, ValueError, "channels is 8, but must be a multiple of the 3 groups"),
        ({"groups": 2}, ValueError, "weights' channels is 8, but must be 4"),
        ({"stride": 0}, ValueError, "stride in height is 0"),
        ({"padding": (1, -1)}, ValueError, "padding is -1"),
        ({"padding": "same"}, TypeError, "padding is of type str"),
        ({"bias": integers(torch, 7)}, ValueError, r"bias has the shape \[7\]"),
        ({"out_dtype": torch.int32}, TypeError, "must hold floats"),
    ]:
        with pytest.raises(error, match=complaint):
            kvferry.conv2d(**{"x": x, "w": w, **arguments})


def test_host_arrays_are_refused():
    with pytest.raises(ValueError, match="x is on the host, but must be on a GPU"):
        kvferry.conv2d(*np.zeros((2, 1, 1, 1, 1), np.float16))


def test_groups_are_in_pytorchs_position(torch):
    x, w = (torch.randn(8, size, 5, 5, device="cuda").half() for size in (8, 1))
    x, w = (each.contiguous(memory_format=torch.channels_last) for each in (x, w))
    assert kvferry.conv2d(x, w, None, 1, 0, 1, 8).equal(kvferry.conv2d(x, w, groups=8))
