"""kvferry.conv2d against PyTorch in float64, on small integers, whose sums are exact."""

import itertools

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


FORMS = {
    "contiguous": lambda torch, tensor: tensor.clone(memory_format=torch.contiguous_format),
    "channels_last": lambda torch, tensor: tensor.clone(memory_format=torch.channels_last),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("forms", itertools.product(FORMS, repeat=2), ids="-".join)
@pytest.mark.parametrize(
    ("x", "w", "arguments"),
    [
        ((2, 64, 16, 16), (40, 64, 3, 3), (1, "same")),
        ((2, 64, 9, 7), (8, 64, 2, 4), (1, "same", (3, 1))),
        ((3, 1, 11, 11), (5, 1, 3, 3), ((2,), "valid")),
        ((2, 24, 7, 7), (24, 1, 4, 4), (1, "same", 1, 24)),
    ],
)
def test_it_stands_in_for_pytorchs(torch, x, w, arguments, forms, is_compiled):
    x, w = (
        FORMS[form](torch, integers(torch, *own)) for form, own in zip(forms, (x, w), strict=True)
    )
    bias, conv2d = integers(torch, len(w)), kvferry.conv2d
    if is_compiled:
        torch.compiler.reset()
        conv2d = torch.compile(conv2d, fullgraph=True, backend="aot_eager")
    expected = torch.nn.functional.conv2d(
        *(each.float().cpu() for each in (x, w, bias)), *arguments
    )
    y = conv2d(x, w, bias, *arguments)
    assert y.cpu().equal(expected.half())
    assert (
        y.stride()
        == FORMS["channels_last" if "channels_last" in forms else "contiguous"](torch, y).stride()
    )
    assert conv2d(x[1], w, bias, *arguments).equal(y[1])


def test_any_strides_will_do(torch):
    x, w = integers(torch, 2, 20, 12, 30).contiguous(), integers(torch, 16, 8, 3, 3)
    x, w = x[:, 1:17:2, :, ::3], w[:, :1].expand(-1, 8, -1, -1)
    whole = torch.zeros(2, 20, 10, 9, device="cuda")
    expected = whole.clone()
    expected[:, 2:18, :, 1:] = reference(torch, x, w)
    out = whole[:, 2:18, :, 1:]
    assert kvferry.conv2d(x, w, out=out) is out and whole.equal(expected)


def test_a_graph_has_the_copies_too(torch):
    x, w = (integers(torch, *shape).contiguous() for shape in [(2, 16, 9, 9), (8, 16, 3, 3)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kvferry.conv2d(x, w)
    for _ in range(2):
        x.copy_(integers(torch, *x.shape))
        graph.replay()
        assert y.equal(reference(torch, x, w).half())


def test_compiled_groups(torch):
    x, w = integers(torch, 1, 16, 6, 6), integers(torch, 16, 1, 3, 3)
    compiled = torch.compile(kvferry.conv2d, fullgraph=True, backend="aot_eager")
    assert compiled(x, w, groups=16).equal(reference(torch, x, w, groups=16).half())


def test_bad_arguments(torch):
    x, w = integers(torch, 1, 8, 4, 4), integers(torch, 8, 8, 3, 3)
    for arguments, error, complaint in [
        ({"x": x[0, 0]}, ValueError, r"x has the shape \[4, 4\], but must have 4 axes"),
        ({"w": integers(torch, 8, 9, 3, 3)}, ValueError, "channels is 9, but must be 8"),
        ({"w": integers(torch, 8, 8, 5, 3)}, ValueError, "must fit the padded input, is 5"),
        ({"x": x.float()}, TypeError, "x holds f32"),
        ({"groups": 3}, ValueError, "channels is 8, but must be a multiple of the 3 groups"),
        ({"groups": 2}, ValueError, "weights' channels is 8, but must be 4"),
        ({"stride": 0}, ValueError, "stride in height is 0"),
        ({"padding": (1, -1)}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, 'padding is "full", but a string must be "same" or'),
        ({"padding": "same", "stride": 2}, ValueError, "under same padding, is 2, but must be 1"),
        ({"stride": (1, 1, 1)}, TypeError, "stride is of type tuple"),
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
