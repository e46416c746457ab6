"""What the attention function hands to the kernel, and what it refuses."""

from types import SimpleNamespace

import pytest
import small_models
import torch
import transformers
from exact_attention import ExactAttention
from torch.nn.functional import scaled_dot_product_attention

import kvferry
import kvferry.integrations.transformers

attention = transformers.AttentionInterface()["kvferry"]
TOKENS = torch.arange(3, 43).view(2, 20)
MODULE = SimpleNamespace(is_causal=True, indexer=SimpleNamespace(block_size=4))


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(kvferry, "attention", stand_in := ExactAttention())
    torch.manual_seed(0)
    with torch.no_grad():
        yield stand_in


def check(found, q, k, v, mask):
    torch.testing.assert_close(
        found[0].transpose(1, 2), scaled_dot_product_attention(q, k, v, mask)
    )


def test_a_model_with_its_own_attention_is_refused_when_it_is_loaded(tmp_path):
    small_models.build("bloom", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="BloomForCausalLM cannot use .* attention of its own"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="kvferry")


def test_a_loaded_model_keeps_the_padding_in_its_chosen_blocks(tmp_path, kernel):
    small_models.build("minimax_m3_vl_text", "eager").save_pretrained(tmp_path)
    mask, logits = (TOKENS > 5).long(), []
    for name in ("sdpa", "kvferry"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, attn_implementation=name
        )
        logits.append(model(TOKENS, attention_mask=mask).logits[mask.bool()])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert kernel.calls


def test_a_name_that_is_put_straight_into_the_config_keeps_the_causal_mask():
    model = small_models.build("bloom", "eager")
    expected = model(TOKENS).logits
    model.config._attn_implementation = "kvferry"
    assert model(TOKENS).logits.equal(expected)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_common_models_keep_to_the_fast_kernels(model_type, kernel):
    model = small_models.build(model_type, "kvferry")
    model(TOKENS)
    assert kernel.calls[-1]["causal"] and kernel.calls[-1]["mask"] is None
    model(TOKENS, attention_mask=(TOKENS > 5).long())
    assert all(call["bias"] is None for call in kernel.calls)


@pytest.mark.parametrize("kept", [0, 1, 4])
def test_the_unused_end_of_a_static_cache_is_hidden(kept):
    logits = []
    for name in ("eager", "kvferry"):
        model = small_models.build("gemma4_text", name)
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        logits.append(model(TOKENS, past_key_values=cache, logits_to_keep=kept).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", "splinter"])
def test_an_encoder_sees_both_ways(model_type, kernel):
    model = transformers.AutoModel.from_config(small_models.config_of(model_type, is_decoder=False))
    model.eval().set_attn_implementation("eager")
    expected = model(TOKENS).last_hidden_state
    model.set_attn_implementation("kvferry")
    torch.testing.assert_close(model(TOKENS).last_hidden_state, expected)
    assert kernel.calls


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("paligemma", transformers.AutoModelForImageTextToText),
        ("pegasus_x", transformers.AutoModelForSeq2SeqLM),
        ("umt5", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_a_causal_mask_holds_in_layers_that_say_they_are_not_causal(model_type, kind, kernel):
    logits = []
    for name in ("eager", "kvferry"):
        torch.manual_seed(0)
        config = small_models.config_of(model_type, is_decoder=False)
        model = kind.from_config(config, attn_implementation=name).eval()
        targets = {"decoder_input_ids": TOKENS[:, :7]} if config.is_encoder_decoder else {}
        logits.append(model(input_ids=TOKENS, **targets).logits)
    assert kernel.calls and (logits[1] - logits[0]).norm() < 1e-4 * logits[0].norm()


def test_keywords_for_the_rest_of_a_model_are_let_through():
    model = small_models.build("llama", "kvferry")
    others = {"token_type_ids": TOKENS * 0, "num_items_in_batch": torch.tensor(38)}
    assert model(TOKENS, labels=TOKENS, **others).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize("given", [None, "bools", "floats"])
@pytest.mark.parametrize("keyword", ["indices", "block_indices"])
def test_only_chosen_keys_are_seen_and_only_if_the_mask_shows_them(keyword, given):
    q, k, v = torch.randn(3, 2, 4, 10, 16)
    block, groups = (1, 1) if keyword == "indices" else (4, 2)
    chosen = torch.randint(-1, -(-10 // block), (2, groups, 10, 2), dtype=torch.int32)
    chosen[..., 0] = 0
    is_chosen = (chosen[..., None] == torch.arange(10) // block).any(3)
    shown = torch.ones(1, 1, 10, 10, dtype=torch.bool).tril()
    masks = {None: None, "bools": shown, "floats": shown.float().log()}
    found = attention(MODULE, q, k, v, masks[given], **{keyword: chosen.squeeze(1)})
    check(found, q, k, v, shown & is_chosen.repeat_interleave(4 // groups, 1))


@pytest.mark.parametrize(
    ("keyword", "shape"), [("s_aux", [4]), ("sinks", [4]), ("sinks", [2, 4, 5, 1])]
)
def test_a_sink_is_a_key_with_no_value(keyword, shape):
    (q, k, v), sinks = torch.randn(3, 2, 4, 5, 16), torch.randn(shape)
    found = attention(MODULE, q, k, v, None, is_causal=False, **{keyword: sinks})
    logits = sinks.view(4, 1, 1).expand(2, 4, 5, 1) if len(shape) == 1 else sinks
    k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
    check(found, q, k, v, torch.nn.functional.pad(logits, (5, 0)))


LAYOUTS = {
    "odd heads": lambda: torch.randn(2, 4, 5, 12),
    "offset": lambda: torch.randn(2, 4, 5, 24)[..., 3:19],
    "stride": lambda: torch.randn(2, 4, 5, 19)[..., :16],
    "transposed": lambda: torch.randn(2, 4, 16, 5).mT,
}


@pytest.mark.parametrize("shape", [(5, 5), (4, 5, 5), (2, 1, 5, 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_the_kernel_cannot_read_is_padded_or_copied(layout, shape):
    q, k, v = (LAYOUTS[layout]() for _ in range(3))
    mask = (torch.rand(shape) > 0.3).mT.contiguous().mT
    check(attention(MODULE, q, k, v, mask), q, k, v, mask)


def test_autocast_chooses_the_kernels_type(kernel):
    exact, errors = small_models.build("llama", "eager")(TOKENS).logits, []
    for name in ("sdpa", "kvferry"):
        model = small_models.build("llama", name)
        with torch.autocast("cpu", torch.bfloat16):
            errors.append((model(TOKENS).logits - exact).norm())
    assert {call["q"].dtype for call in kernel.calls} == {torch.bfloat16}
    assert errors[1] < 2 * errors[0]


def test_the_adapter_is_traced_in_one_graph(monkeypatch):
    def traceable(q, k, v, mask, causal, scale, *, out, **_):
        return out.copy_(scaled_dot_product_attention(q, k, v, mask, 0, causal, enable_gqa=True))

    monkeypatch.setattr(kvferry, "attention", traceable)
    model, mask = small_models.build("llama", "kvferry"), (TOKENS > 5).long()
    forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    logits = [
        each(TOKENS, attention_mask=mask, use_cache=False).logits for each in (forward, model)
    ]
    torch.testing.assert_close(*logits)


def test_backward_reaches_the_kernel_from_every_input():
    inputs = [torch.randn(shape) for shape in [(2, 4, 5, 16)] * 3 + [(5, 5), (4,)]]
    q, k, v, bias, sinks = (each.requires_grad_() for each in inputs)
    with torch.enable_grad():
        attention(MODULE, q, k, v, None, position_bias=bias, s_aux=sinks)[0].sum().backward()
    assert all(each.grad.any() for each in inputs)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"head_mask": torch.ones(4)}, "keyword head_mask holds a tensor"),
        ({"novel": {"gates": [torch.ones(4)]}}, "keyword novel holds a tensor"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "keyword cu_seq_lens_q holds a tensor"),
        ({"sinks": torch.ones(4), "s_aux": torch.ones(4)}, "keyword s_aux holds a tensor"),
        ({"block_indices": torch.zeros(1, 1, 5, 1), "cache_position": 0}, "padding is lost"),
        ({"dropout": 0.5}, "a dropout of 0.5"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_what_would_be_ignored_is_refused(keywords, reason):
    with pytest.raises(ValueError, match=f"SimpleNamespace cannot use .*{reason}"):
        attention(MODULE, *torch.randn(3, 1, 4, 5, 16), None, **keywords)


def test_a_layer_that_does_not_say_whether_it_is_causal_is_refused():
    with pytest.raises(ValueError, match="neither a mask nor is_causal"):
        attention(SimpleNamespace(), *torch.randn(3, 1, 4, 5, 16), None)
