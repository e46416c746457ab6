"""New keys and values, written to their slots."""

import numpy as np
import pytest

import kvferry

LBNHC = kvferry.order.VLLM_LBNHC


def test_tokens_go_to_their_slots_and_bad_slots_are_reported(gpu):
    before = np.arange(3 * 2 * 4 * 32, dtype=np.float32).reshape(3, 2, 4, 32)
    layers = [gpu.array(before) for _ in range(2)]
    pool, new = kvferry.Pool(layers, LBNHC), -before.reshape(-1, 2, 16)
    k, v = new[:3], new[3:6]
    kvferry.write(pool, 1, gpu.array(k), gpu.array(v), [9, -1, 2]).wait()
    work = kvferry.write(pool, 0, gpu.array(k), gpu.array(v), gpu.array(np.array([9, 12, 2])))
    with pytest.raises(IndexError, match="12"):
        work.wait()
    expected = before.copy()
    expected[[2, 0], :, [1, 2]] = np.concatenate([k, v], -1)[[0, 2]]
    assert all((gpu.read(layer) == expected).all() for layer in layers)


def test_bad_arguments_are_named(gpu):
    zeros = np.zeros((2, 1, 4, 32), np.float16)
    layer, k = gpu.array(zeros), gpu.array(np.ones((1, 1, 16), np.float16))
    pool, wide = kvferry.Pool([layer], LBNHC), gpu.array(np.ones((1, 1, 16), np.float32))
    as_bytes = kvferry.Pool([gpu.array(zeros.astype(np.uint8))], LBNHC)
    for error, complaint, arguments in [
        (ValueError, "the pool is on the host", (kvferry.Pool([zeros], LBNHC), 0, k, k, [0])),
        (IndexError, "the layer is 1", (pool, 1, k, k, [0])),
        (ValueError, "k is on the host", (pool, 0, np.ones((1, 1, 16), np.float16), k, [0])),
        (ValueError, r"v has the shape \[2, 1, 4, 32\]", (pool, 0, k, layer, [0])),
        (TypeError, "v holds f32, but must hold f16", (pool, 0, k, wide, [0])),
        (TypeError, "views of it as float8_e4m3fn", (as_bytes, 0, k, k, [0])),
        (ValueError, "k_scale is given", (pool, 0, k, k, [0], 2.0)),
        (TypeError, "v_scale must be a number", (pool, 0, k, k, [0], None, "2")),
    ]:
        with pytest.raises(error, match=complaint):
            kvferry.write(*arguments)
    assert not gpu.read(layer).any()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_what_pytorch_gives(torch, name):
    fp8 = getattr(torch, name)
    keys, values = (torch.zeros(64, 4, dim, device="cuda").to(fp8) for dim in (192, 128))
    pool = kvferry.Pool([keys, values], "kv | (block token) head dim", token=16)
    new = (100 * torch.randn(40, 4, 320, device="cuda")).bfloat16().split([192, 128], -1)
    slots, scales = torch.randperm(64, device="cuda")[:40], torch.rand(4, device="cuda") / 100
    kvferry.write(pool, 0, *new, slots, k_scale=0.25, v_scale=scales).wait()
    most = torch.finfo(fp8).max
    for cache, given, scale in zip((keys, values), new, (0.25, scales[:, None]), strict=True):
        expected = (given.float() / scale).clamp(-most, most).to(fp8)
        assert cache.view(torch.uint8)[slots].equal(expected.view(torch.uint8))


def step_of(torch, device):
    layers = [torch.zeros(4, 16, 2, 128, device=device).half().transpose(1, 2) for _ in range(2)]
    pool = kvferry.Pool(layers, LBNHC)

    def step(x, slots):
        kvferry.write(pool, 1, x * 2, x + 1, slots)
        return layers[1].float().sum(-1)

    return layers, step


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_write_is_seen_by_what_follows(torch, mode):
    (expected, eager), (found, step) = step_of(torch, "cuda"), step_of(torch, "cuda")
    for layer in found:
        torch._dynamo.mark_static_address(layer)
    compiled = torch.compile(step, fullgraph=True, mode=mode)
    for _ in range(4):
        x, slots = torch.randint(9, (5, 2, 64)).half().cuda(), torch.randperm(64)[:5].cuda()
        assert compiled(x, slots).equal(eager(x, slots))
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    "options", [{"backend": "aot_eager"}, {"mode": "reduce-overhead"}], ids=["eager", "graphs"]
)
def test_a_bad_slot_in_a_compiled_write_fails_the_next_call(torch, options):
    layers, step = step_of(torch, "cuda")
    for layer in layers:
        torch._dynamo.mark_static_address(layer)
    compiled, x = torch.compile(step, fullgraph=True, **options), torch.ones(1, 2, 64).half().cuda()
    for slot in (1, 2, 3, 99):
        compiled(x, torch.tensor([slot], device="cuda"))
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="was not checked: .* is 99"):
        step(x, [0])
    step(x, [0])


def test_a_write_is_traced_as_a_change_of_its_layer():
    torch = pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    (layers, step), seen = step_of(torch, "cpu"), []

    def backend(graph, inputs):
        seen.extend(inputs + [str(node.target) for node in graph.graph.nodes])
        return lambda *_: [None]

    torch.compile(step, fullgraph=True, backend=backend)(torch.ones(1, 2, 64), torch.tensor([0]))
    assert [sum(each is layer for each in seen) for layer in layers] == [0, 1]
    assert "kvferry.write" in [each for each in seen if isinstance(each, str)]


def test_the_operator_passes_opcheck(torch):
    import kvferry.ops  # noqa: F401

    cache, k = (
        torch.randn(*shape, device="cuda").half() for shape in ((4, 2, 16, 128), (3, 2, 64))
    )
    arguments = ([cache], "block head token (kv dim)", 0, k, k, torch.tensor([7, -1, 40]).cuda())
    torch.library.opcheck(torch.ops.kvferry.write.default, arguments)
