"""`OffloadedCache` and the attention function, in the models of transformers."""

import copy
import gc
import io
import pickle
import pydoc_data.topics
import weakref
from pathlib import Path

import pytest
import small_models
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

from kvferry import quality
from kvferry.integrations.transformers import OffloadedCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="NOT RUN: no GPU")
SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
CONFIGS = {
    "full": lambda: transformers.LlamaConfig(**SMALL),
    "sliding": lambda: transformers.Gemma3TextConfig(**SMALL, **SLIDING),
    "shared": lambda: transformers.Gemma3nTextConfig(
        **SMALL,
        **SLIDING,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=97,
        hidden_size_per_layer_input=8,
        activation_sparsity_pattern=[0.0] * 4,
    ),
    "mla": lambda: transformers.DeepseekV3Config(
        **SMALL | {"num_key_value_heads": 4, "head_dim": 8},
        first_k_dense_replace=4,
        kv_lora_rank=24,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
    "capped": lambda: transformers.Gemma2Config(
        **SMALL, **SLIDING, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **SMALL, **SLIDING, num_local_experts=2, num_experts_per_tok=2
    ),
    "hybrid": lambda: transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"] * 2),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def small_layers_are_prefetched(monkeypatch):
    """So that on a GPU, each test sees layers that are too small for it and then large enough."""
    monkeypatch.setattr("kvferry.integrations.transformers._cache._MIN_PREFETCH_BYTES", 8192)


def build(name, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[name](), **settings).to(DEVICE).eval()


def padded_batch():
    tokens = torch.randint(2, 97, (3, 9), generator=torch.Generator().manual_seed(1))
    tokens[1, :4] = tokens[2, :1] = 0
    return {"input_ids": tokens.to(DEVICE), "attention_mask": (tokens != 0).long().to(DEVICE)}


def check_generates_the_same(model, inputs, codec=None, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cache = OffloadedCache(model.config, codec)
    plain, ours = (
        model.generate(**inputs, **settings, **own) for own in ({}, {"past_key_values": cache})
    )
    assert ours.sequences.equal(plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=1e-3)
    assert cache.get_seq_length() >= inputs["input_ids"].shape[1]
    return ours.sequences


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["full", "sliding", "shared", "mla", "hybrid"])
def test_a_padded_batch_gives_the_same_tokens(name, beams):
    check_generates_the_same(build(name), padded_batch(), max_new_tokens=40, num_beams=beams)


@pytest.mark.parametrize("name", ["full", "sliding"])
def test_rejected_draft_tokens_are_cropped(name):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3], device=DEVICE)}
    check_generates_the_same(build(name), inputs, max_new_tokens=30, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_trained_model_gives_the_same_tokens(beams):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    except OSError as error:
        pytest.skip(f"NOT RUN: {name} cannot be downloaded: {error}")
    prompts = ["The capital of France is", "A ferry carries people and cars across"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    tokens = check_generates_the_same(model, dict(inputs), max_new_tokens=12, num_beams=beams)
    assert "Paris" in tokenizer.decode(tokens[0])


@pytest.mark.parametrize("name", ["full", "sliding"])
def test_a_prompts_cache_is_copied_edited_and_used_again(name):
    model, tokens = build(name), padded_batch()["input_ids"][:1]
    caches = DynamicCache(config=model.config), OffloadedCache(model.config)
    results = []
    for cache in caches:
        for piece in tokens.split([7, 1, 1], dim=1):
            model(piece, past_key_values=cache)
        twin = copy.deepcopy(cache)
        model(tokens[:, :1], past_key_values=cache)
        twin.batch_repeat_interleave(3)
        model(torch.arange(12, device=DEVICE).view(3, 4), past_key_values=twin)
        twin.batch_select_indices(torch.tensor([2, 0], device=DEVICE))
        results.append(
            [(layer.keys, layer.values) for each in (cache, twin) for layer in each.layers]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    caches[1].reset()
    assert model(tokens, past_key_values=caches[1]).logits.allclose(model(tokens).logits, atol=1e-4)


@pytest.mark.parametrize("name", ["full", "sliding", "mla"])
@pytest.mark.parametrize("how", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 5}])
def test_lossless_packing_gives_the_same_tokens(name, how):
    repeating = {"input_ids": torch.tensor([[5, 6, 7, 8] * 9], device=DEVICE)}
    inputs = padded_batch() if "num_beams" in how else repeating
    model = build(name, dtype=torch.bfloat16, attn_implementation="eager")
    check_generates_the_same(model, inputs, "lossless", max_new_tokens=30, **how)


@pytest.mark.parametrize(("codec", "gain", "error"), [("int8", 2, 0.08), ("int4", 2.95, 0.6)])
def test_a_lossy_cache_is_smaller_and_rounds_each_token_once(codec, gain, error):
    config = transformers.LlamaConfig(**SMALL)
    plain, packed = OffloadedCache(config), OffloadedCache(config, codec)
    states = torch.randn(2, 2, 8, 160, 128, generator=torch.Generator().manual_seed(0))
    states, seen = states.half().to(DEVICE), []
    for piece in states.split([37, 1, 10, 1, 111], dim=3):
        plain.update(*piece, 0)
        assert packed.update(*piece, 0)[1][:, :, -piece.shape[3] :].equal(piece[1])
        seen.append(packed.layers[0].keys[:, :, :32].clone())
    assert all(each.equal(seen[0]) for each in seen)
    assert plain.host_bytes == states.nbytes >= gain * packed.host_bytes
    twin, layer = copy.deepcopy(packed).layers[0], packed.layers[0]
    assert twin.keys.equal(layer.keys)
    layer.crop(-21)
    layer.update(*states[..., :30, :])
    assert 0 < (torch.stack([twin.keys, twin.values]) - states).abs().max() < error
    assert layer.values[:, :, :128].equal(twin.values[:, :, :128])


def filled(codec=None):
    """A cache whose first layer has 40 tokens, those states, and what `update` returned."""
    states = torch.randn(2, 2, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    cache, states = OffloadedCache(CONFIGS["full"](), codec), states.bfloat16().to(DEVICE)
    return cache, states, cache.update(*states, 0)


EDITS = {
    "item": lambda layer: layer.values.__setitem__((..., slice(4, 8), slice(None)), 0),
    "view": lambda layer: layer.keys[0].transpose(0, 1).mul_(2),
    "piece": lambda layer: layer.keys.split(4, 2)[1].zero_(),
    "data": lambda layer: layer.keys.data.zero_(),
    "new data": lambda layer: setattr(layer.keys, "data", torch.zeros_like(layer.keys)),
    "detached": lambda layer: layer.values.detach().zero_(),
    "out": lambda layer: torch.neg(layer.keys, out=layer.values),
    "attribute": lambda layer: setattr(layer, "keys", layer.keys * 2),
    "none": lambda layer: setattr(layer, "values", None),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("codec", [None, "lossless"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_layer_raises(edit, codec, mode):
    with mode():
        cache, states, _ = filled(codec)
        layer = cache.layers[0]
        with pytest.raises((RuntimeError, AttributeError), match="an offloaded layer's keys"):
            EDITS[edit](layer)
        assert torch.stack([layer.keys, layer.values]).equal(states)


def test_what_is_made_from_a_layer_can_be_edited():
    cache, states, _ = filled()
    keys = cache.layers[0].keys
    for made in (keys.clone(), keys + 0, copy.deepcopy(keys), pickle.loads(pickle.dumps(keys))):
        assert type(made) is torch.Tensor and made.mul_(2).equal(2 * states[0])
    assert torch.empty_like(keys).copy_(keys).equal(states[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("codec", [None, "lossless"])
def test_an_edit_of_what_update_returned_raises_until_a_reset(codec, mode):
    with mode():
        cache, states, (_, values) = filled(codec)
        values[:, :, 4:8] = 0
        uses = (lambda: cache.update(*states, 0), lambda: list(cache), lambda: copy.deepcopy(cache))
        for use in uses:
            with pytest.raises(RuntimeError, match="were edited in place"):
                use()
        cache.reset()
        assert cache.update(*states, 0)[1].equal(states[1])


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_watching_for_edits_does_not_keep_a_layer(codec):
    cache, _, returned = filled(codec)
    memory = weakref.ref(returned[0].untyped_storage())
    assert memory() is not None
    del returned
    gc.collect()
    assert memory() is None and cache.get_seq_length() == 40


def saved_and_loaded(cache, map_location=None, **settings):
    file = io.BytesIO()
    torch.save(cache, file, **settings)
    file.seek(0)
    return torch.load(file, map_location, weights_only=False)


def loaded_as_weights(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    classes = {type(each) for layer in cache.layers for each in (cache, layer, layer._host)}
    with torch.serialization.safe_globals(list(classes)):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def with_copied_layers(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


COPIES = {
    "deepcopy": copy.deepcopy,
    "layers": with_copied_layers,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "save": saved_and_loaded,
    "twice": lambda cache: saved_and_loaded(copy.deepcopy(saved_and_loaded(cache))),
    "old format": lambda cache: saved_and_loaded(cache, _use_new_zipfile_serialization=False),
    "map_location": lambda cache: saved_and_loaded(cache, DEVICE),
    "weights_only": loaded_as_weights,
}


@pytest.mark.parametrize("codec", [None, "lossless", "int8"])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_goes_on_as_the_cache_does(how, codec):
    model = build("sliding", dtype=torch.bfloat16, attn_implementation="eager")
    tokens = torch.randint(97, (3, 60), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    cache = OffloadedCache(model.config, codec)
    for piece in tokens[:, :41].split(40, 1):
        model(piece, past_key_values=cache)
    cache.reorder_cache(torch.tensor([2, 2, 0]))
    twin = COPIES[how](cache)
    for piece in tokens[:, 41:].split([1, 17, 1], 1):
        assert model(piece, past_key_values=twin).logits.equal(
            model(piece, past_key_values=cache).logits
        )
    assert twin.get_seq_length() == 60


@pytest.mark.parametrize("tokens", [0, 5, 41])
@pytest.mark.parametrize("codec", [None, "lossless", "int4"])
def test_a_cache_goes_on_from_its_file(tmp_path, codec, tokens):
    config = transformers.Gemma3TextConfig(**SMALL | {"head_dim": 64}, **SLIDING)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).eval()
    ids = torch.randint(97, (3, 60), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    cache = OffloadedCache(config, codec)
    if tokens:
        model(ids[:, :tokens], past_key_values=cache)
        cache.reorder_cache(torch.tensor([2, 2, 0]))
    cache.save(tmp_path / "first")
    OffloadedCache.load(tmp_path / "first", config, DEVICE).save(tmp_path / "second")
    twin = OffloadedCache.load(str(tmp_path / "second"), config, DEVICE)
    for piece in ids[:, 41:].split([1, 17, 1], 1):
        ours, theirs = (model(piece, past_key_values=each).logits for each in (twin, cache))
        assert ours.equal(theirs)
    assert twin.get_seq_length() == tokens + 19


def test_a_file_that_is_short_damaged_or_another_model_s_is_refused(tmp_path):
    path, config = tmp_path / "cache", CONFIGS["full"]()
    filled("lossless")[0].save(path)
    file = path.read_bytes()
    with pytest.raises(ValueError, match="its model's num_key_value_heads is 2, but must be 4"):
        OffloadedCache.load(path, transformers.LlamaConfig(**SMALL | {"num_key_value_heads": 4}))
    for damaged, complaint in [
        (file[:-1], "not a whole"),
        (file[:-1] + bytes([file[-1] ^ 1]), "damaged"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=complaint):
            OffloadedCache.load(path, config)
    with pytest.raises(ValueError, match="layer 0 is a .* but must be offloaded to be saved"):
        OffloadedCache(CONFIGS["hybrid"]()).save(path)


def test_the_stored_file_opens():
    samples = Path(__file__).parents[1] / "samples"
    config = transformers.LlamaConfig(**SMALL | {"head_dim": 64, "num_hidden_layers": 1})
    layer = OffloadedCache.load(samples / "offloaded-cache-1.safetensors", config, DEVICE).layers[0]
    expected = torch.arange(2 * 19 * 64).remainder(251).view(2, 1, 1, 19, 64).bfloat16()
    assert torch.stack([layer.keys, layer.values]).cpu().equal(expected)


def test_the_quality_command_on_a_trained_model_whose_keys_have_large_offsets(capsys):
    name = "EleutherAI/pythia-160m"
    try:
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"NOT RUN: {name} cannot be downloaded: {error}")
    text = Path(pydoc_data.topics.__file__)
    quality.main([name, "--text", str(text), "--prefix", "200", "--scored", "24"])
    lines = capsys.readouterr().out.splitlines()[2:]
    rows = {line[:19].strip(): [float(each) for each in line[19:].split()[:2]] for line in lines}
    assert rows["lossless"][0] >= 1.38 and rows["lossless"][1] == 0
    assert rows["int8"][0] >= 2 and rows["int8"][1] <= 0.5
    assert rows["int4"][1] < rows["a plain FP8 cache"][1] == rows["FP8, lossless"][1]
    with pytest.raises(SystemExit):
        quality.main([name, "--text", str(text), "--prefix", "100000"])
    assert "100256 tokens, but the model takes 2048" in capsys.readouterr().err


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_a_loaded_cache_is_cropped_before_its_first_step(codec):
    cache, states, _ = filled(codec)
    layer = saved_and_loaded(cache).layers[0]
    layer.crop(-10)
    layer.update(*states[..., 30:32, :])
    assert layer.keys.equal(states[0, ..., :32, :])


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_a_saved_cache_holds_no_token_that_was_dropped(codec):
    cache, states, _ = filled(codec)
    cache.batch_select_indices(torch.tensor([0]))
    fresh = OffloadedCache(CONFIGS["full"](), codec)
    fresh.update(*states[:, :1], 0)
    saved = [saved_and_loaded(each).layers[0]._host._memory for each in (cache, fresh)]
    assert saved[0].untyped_storage().nbytes() == cache.host_bytes and saved[0].equal(saved[1])


@needs_gpu
@pytest.mark.parametrize("codec", [None, "lossless"])
def test_a_cache_is_saved_while_busy_and_loaded_for_the_cpu(codec):
    cache, states, _ = filled(codec)
    torch.cuda._sleep(100_000_000)
    cache.update(*states, 0)
    assert saved_and_loaded(cache, "cpu").layers[0].keys.equal(states[0].repeat(1, 1, 2, 1).cpu())


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", **settings)


@pytest.mark.parametrize(("name", "codec"), [("llama", None), ("gemma2", "lossless")])
def test_a_compiled_model_gives_the_same_logits(name, codec):
    model = small_models.build(name, None).to(DEVICE, torch.bfloat16 if codec else torch.float32)
    forward, tokens = compiled(model.forward), torch.arange(54, device=DEVICE).view(2, 27)
    plain, ours = DynamicCache(config=model.config), OffloadedCache(model.config, codec)
    for piece in tokens.split([23, 1, 1, 2], 1):
        expected = model(piece, past_key_values=plain).logits
        found = forward(piece, past_key_values=ours).logits
        assert (found - expected).norm() < (0.05 if codec else 1e-4) * expected.norm()
    read = compiled(lambda layer: layer.keys[0] * 2)
    assert read(ours.layers[1]).equal(ours.layers[1].keys[0] * 2)


def test_a_float32_model_under_autocast_gives_the_same_tokens():
    with torch.autocast(DEVICE, torch.bfloat16):
        model = build("sliding", attn_implementation="eager")
        check_generates_the_same(model, padded_batch(), max_new_tokens=10)


def test_misuse_is_named():
    model, tokens = build("full"), padded_batch()["input_ids"]
    with pytest.raises(ValueError, match="codec is 'zip'"):
        OffloadedCache(model.config, codec="zip")
    with pytest.raises(TypeError, match="holds f32"):
        model(tokens, past_key_values=OffloadedCache(model.config, "int8"))
    cache = OffloadedCache(model.config)
    with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
        model(tokens, past_key_values=cache)
    model(tokens, past_key_values=cache)
    with pytest.raises(ValueError, match=r"are \(2, 2, 9, 16\).* but must be \(3, 2, 9, 16\)"):
        model(tokens[:2], past_key_values=cache)


@needs_gpu
def test_only_two_layers_are_on_the_gpu_and_a_dropped_cache_leaves_no_write_behind():
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 12})
    cache, states = OffloadedCache(config), torch.ones(1, 8, 4096, 128, device=DEVICE)
    for new in (states, states[:, :, :1], states[:, :, :1]):
        torch.cuda.reset_peak_memory_stats()
        torch.cuda._sleep(100_000_000)
        for layer in range(12):
            assert cache.update(new, new, layer)[0].shape[2] >= 4096
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2.1 * states.nbytes
    del cache
    reused = [torch.zeros(4099, 2048, device=DEVICE) for _ in range(3)]
    torch.cuda.synchronize()
    assert not any(each.any() for each in reused)


@needs_gpu
@pytest.mark.parametrize("mask", ["none", "padding", "additive"])
@pytest.mark.parametrize("name", ["full", "sliding", "capped", "sinks", "mla"])
def test_attention_is_as_near_to_float32_as_eager_attention_is(name, mask):
    inputs = padded_batch()
    real = inputs["attention_mask"].bool() | (mask == "none")
    results = []
    for kind, dtype in [
        ("eager", torch.float32),
        ("eager", torch.float16),
        ("kvferry", torch.float16),
    ]:
        model = build(name, attn_implementation=kind).to(dtype)
        hidden = ~(real[:, None, None, :] & torch.ones(9, 9, device=DEVICE).tril().bool())
        additive = hidden.to(dtype) * torch.finfo(dtype).min
        masks = {"none": [None] * 2, "padding": [real[:, :8], real], "additive": [additive]}[mask]
        pieces, cache = (
            inputs["input_ids"].split([9] if mask == "additive" else [8, 1], 1),
            OffloadedCache(model.config),
        )
        steps = zip(pieces, masks, strict=True)
        logits = [
            model(piece, attention_mask=own, past_key_values=cache).logits for piece, own in steps
        ]
        results.append(torch.cat(logits, 1)[real].float())
    errors = [(each - results[0]).norm() for each in results[1:]]
    assert errors[1] < 2 * errors[0]


@needs_gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_attention_under_autocast_is_as_near_to_float32_as_sdpa_is(is_compiled):
    tokens, results = padded_batch()["input_ids"], []
    for kind in ("sdpa", "kvferry"):
        model = build("full", attn_implementation=kind)
        forward = compiled(model.forward, fullgraph=True) if is_compiled else model
        with torch.autocast("cuda", torch.bfloat16):
            results.append(forward(tokens, use_cache=False).logits.float())
    exact = build("full", attn_implementation="eager")(tokens).logits
    assert (results[1] - exact).norm() < 2 * (results[0] - exact).norm()


@needs_gpu
def test_attention_runs_with_gradients_on_but_has_no_backward():
    model = build("full", attn_implementation="kvferry", dtype=torch.bfloat16)
    tokens = padded_batch()["input_ids"]
    expected = model(tokens).logits
    with torch.enable_grad():
        logits = model(tokens).logits
        torch.testing.assert_close(logits, expected)
        with pytest.raises(RuntimeError, match="forward only"):
            logits.sum().backward()
