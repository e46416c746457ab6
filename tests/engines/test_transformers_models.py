"""Any causal model of transformers gives the right logits with kvferry, or is refused by name."""

import inspect

import pytest
import small_models
import torch
from exact_attention import ExactAttention
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

import kvferry
from kvferry.integrations.transformers import OffloadedCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Only these may be refused. A later version of transformers has moved some to AttentionInterface.
OWN_ATTENTION = set(
    """big_bird bloom codegen cpmant falcon git got_ocr2 gpt_neo gpt_neox_japanese gptj
    megatron-bert mpt mvp openai-gpt prophetnet reformer rembert roformer rwkv trocr xglm xlm
    xlnet""".split()
)
NO_ATTENTION = {"falcon_mamba", "mamba", "mamba2", "xlstm"}
# They refuse a DynamicCache, or ignore it.
NO_DYNAMIC_CACHE = {"blt", "minimax", "openai-gpt", "reformer", "rwkv", "xlm", "xlnet", "xlstm"}
# Their steps need inputs that only `generate` prepares.
ONLY_GENERATE = {"cpmant", "git", "prophetnet"}
# Their padding can reach real tokens. Its rows see no key, which in eager attention means every
# key, those of the future included. In SDPA and in kvferry they are zeros.
LEAKY_PADDING = {"blt", "minimax_m3_vl_text", "recurrent_gemma"}

TOKENS = torch.randint(
    3, small_models.VOCABULARY, (3, 24), generator=torch.Generator().manual_seed(1)
)
# The padding ends inside a block of keys.
IS_REAL = torch.arange(24) >= torch.tensor([[0], [6], [1]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=small_models.TYPES)
def model_type(request):
    if reason := small_models.NOT_BUILT.get(request.param):
        pytest.skip(f"NOT RUN: {request.param} is not built: {reason}")
    return request.param


def whole(model, is_padded, **settings):
    is_real = IS_REAL | (not is_padded)
    # With no mask, Moshi's eager attention sees the future in some versions.
    if is_padded or model.config.model_type == "moshi":
        settings["attention_mask"] = is_real.long()
    logits = model(TOKENS, use_cache=False, **settings).logits
    return logits[is_real] if is_padded else logits


def in_steps(model, is_padded, cache=None):
    """A prompt, two steps of decoding, and two tokens at once."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    if cache is None and model.config.model_type not in NO_DYNAMIC_CACHE:
        cache = DynamicCache(config=model.config)
    tokens, is_real = TOKENS.to(model.device), IS_REAL.to(model.device) | (not is_padded)
    logits = []
    for start, end in [(0, 20), (20, 21), (21, 22), (22, 24)]:
        mask = is_real[:, :end].long()
        output = model(tokens[:, start:end], attention_mask=mask, use_cache=True, **{name: cache})
        cache = getattr(output, name) if cache is None else cache
        logits.append(output.logits)
    assert any(
        isinstance(each, DynamicLayer) and each.get_seq_length() == 24 for each in cache.layers
    )
    return torch.cat(logits, 1)[is_real]


def generated(model, cache):
    output = model.generate(
        TOKENS[:1].to(model.device),
        past_key_values=cache,
        min_new_tokens=3,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)


def check_close(found, expected, what):
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    assert error < 1e-3, what


def check_refusal(model, model_type, error):
    assert model_type in OWN_ATTENTION, error
    assert f'{type(model).__name__} cannot use attn_implementation="kvferry"' in str(error)


def test_nearly_every_type_is_built():
    assert len(small_models.TYPES) > 170
    assert len(small_models.NOT_BUILT) < 0.02 * len(small_models.TYPES)


def test_attention_gives_eagers_logits_or_is_refused(model_type, monkeypatch):
    monkeypatch.setattr(kvferry, "attention", kernel := ExactAttention())
    eager = small_models.build(model_type, "eager")
    with_padding = small_models.build(model_type, "sdpa") if model_type in LEAKY_PADDING else eager
    uses = {
        "prefill": (eager, lambda model: whole(model, False)),
        "logits_to_keep": (eager, lambda model: whole(model, False, logits_to_keep=4)),
        "a padded batch": (with_padding, lambda model: whole(model, True)),
    }
    if model_type not in NO_ATTENTION | {"blt"}:
        uses["decode"] = (eager, lambda model: in_steps(model, False))
        uses["padded decode"] = (with_padding, lambda model: in_steps(model, True))

    try:
        ours = small_models.build(model_type, "kvferry")
    except ValueError as error:
        check_refusal(eager, model_type, error)
    else:
        for what, (reference, use) in uses.items():
            kernel.calls.clear()
            check_close(use(ours), use(reference), what)
            assert kernel.calls or model_type in NO_ATTENTION, what

    expected = whole(with_padding, True)
    kernel.calls.clear()
    try:
        eager.set_attn_implementation("kvferry")
    except ValueError as error:
        check_refusal(eager, model_type, error)
    check_close(whole(eager, True), expected, "a switch")
    # transformers does not switch a model that it knows to have its own attention.
    assert kernel.calls or model_type in OWN_ATTENTION | NO_ATTENTION


def test_the_cache_gives_dynamic_caches_logits_or_is_refused(model_type, monkeypatch):
    # Some layers are then loaded ahead, and some are not.
    monkeypatch.setattr("kvferry.integrations.transformers._cache._MIN_PREFETCH_BYTES", 8192)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = small_models.build(model_type, None).to(DEVICE)

    def run(cache):
        if model_type in ONLY_GENERATE | NO_DYNAMIC_CACHE:
            return generated(model, cache)
        return in_steps(model, True, cache)

    if model_type in NO_DYNAMIC_CACHE:
        try:
            run(DynamicCache(config=model.config))
        except Exception as error:
            with pytest.raises(type(error)):
                run(OffloadedCache(model.config))
            return
    plain = DynamicCache(config=model.config)
    if not any(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in plain.layers):
        with pytest.raises(ValueError, match="none of the config's layers can be offloaded"):
            OffloadedCache(model.config)
        return
    ours = OffloadedCache(model.config)
    check_close(run(ours), run(plain), "logits")
    assert ours.host_bytes > 0 or model_type in NO_DYNAMIC_CACHE
