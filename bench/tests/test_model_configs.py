"""`--model` against transformers: every config is sized as its model's cache is, or is refused.

KVFERRY_BENCH is the path of a built kvferry-bench. With `-s`, the outcomes are counted.
"""

import collections
import copy
import gc
import json
import os
import re
import subprocess
import tempfile

import pytest

BENCH = os.environ.get("KVFERRY_BENCH")
if not BENCH:
    pytest.skip("KVFERRY_BENCH does not name a built kvferry-bench", allow_module_level=True)
os.environ["HF_HUB_OFFLINE"] = "1"
# Importing and building hundreds of models would spend much of its time in the collector.
gc.set_threshold(200_000)
pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from cache_oracle import elements_per_token  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
pytestmark = pytest.mark.filterwarnings("ignore")

# In FP8, a byte is an element.
ONE_TOKEN = (
    "kv --kv-dtype fp8 --direction h2h --pattern fc --num-blocks 1 --tokens-per-block 1"
    " --warmup 0 --iters 1"
).split()
TYPES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
PLAIN = {"full_attention", "sliding_attention"}

# What a class needs, beyond its defaults, to build a model with a cache.
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
REPAIRS = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "chameleon": {"vocabulary_map": {"<image>": 0}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 2},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gemma3n_text": {"num_hidden_layers": 20},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "indexer_head_dim": 128,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
        "indexer_budget": 64,
        "head_dim": 128,
    },
    "step3p5": {"sliding_window": 64},
    "zamba2": {"num_hidden_layers": 54},
}

# Settings that no class has by default. None of these may be refused.
SPELLINGS = [
    ("nemotron_h", {"hybrid_override_pattern": "M*-E*M"}),
    ("qwen3_next", {"full_attention_interval": 3}),
    ("jamba", {"attn_layer_period": 3, "attn_layer_offset": 2}),
    ("zamba", {"attn_layer_period": 2, "attn_layer_offset": 0}),
    ("lfm2", {"full_attn_idxs": [2, 5]}),
    ("recurrent_gemma", {"block_types": ["attention", "recurrent"], "num_key_value_heads": 1}),
    (
        "kimi_linear",
        {"linear_attn_config": {"full_attn_layers": [1, 6], "kda_layers": [2, 3, 4, 5]}},
    ),
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gemma4_text", {"global_head_dim": 128, "num_global_key_value_heads": 1}),
    ("gemma4_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 5}),
    ("gemma4_text", {"per_layer_config": {"5": {"num_key_value_heads": 2}}}),
    ("inkling_text", {"local_layer_ids": [0, 3], "swa_head_dim": 64}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSSFSF"}),
    ("glm_moe_dsa", {"index_topk_freq": 3, "index_skip_topk_offset": 1}),
    ("dots3_note_text", {"use_dsa": False, "swa_kv_lora_rank": 256}),
    ("mistral_large4_text", {"kv_source_layers": [0, 0, 2, 3, 4, 4]}),
    ("minimax_m3_vl_text", {"sparse_attention_config": {"sparse_attention_freq": [0, 1] * 3}}),
]


@pytest.fixture(scope="module")
def size(tmp_path_factory):
    """The elements that the benchmark moves for a token, or None if it refuses by a field."""
    path = tmp_path_factory.mktemp("model") / "config.json"

    def size(saved):
        path.write_text(json.dumps(saved))
        run = subprocess.run([BENCH, *ONE_TOKEN, "--model", path], capture_output=True, text=True)
        if run.returncode == 0:
            return int(run.stdout.splitlines()[1].split(",")[5])
        if run.returncode != 1 or not re.search(r"`[\w.\[\]]+`", run.stderr):
            # Unlike an assertion, this is no `Exception`, so `sweep` lets it through.
            pytest.fail(f"{saved['model_type']}: {run.stderr}")
        return None

    return size


def in_full(config):
    return json.loads(config.to_json_string(use_diff=False))


def without_defaults(config):
    saved, defaults = in_full(config), in_full(type(config)())
    kept = {key: value for key, value in saved.items() if (key, value) not in defaults.items()}
    return kept | {"model_type": config.model_type}


def variants(default):
    """Few layers, for speed. Wider heads first, which tell a fixed default from a derived one."""
    kinds = set(getattr(default, "layer_types", None) or [])
    is_plain = kinds <= PLAIN and not default.is_heterogeneous
    has_sliding_heads = default.model_type.startswith(("inkling", "mimo"))
    settings = {"num_hidden_layers": 2 if is_plain and not has_sliding_heads else 9}
    if "is_decoder" in vars(default):
        settings["is_decoder"] = True
    settings |= REPAIRS.get(default.model_type, {})
    wider = {"hidden_size": 4, "num_attention_heads": 2}
    saved = in_full(default)
    names = {name: default.attribute_map.get(name, name) for name in wider}
    return [
        settings | {key: saved[key] * wider[name] for name, key in names.items() if saved.get(key)},
        settings,
    ]


def load(config_class, saved):
    """None if the class does not take it."""
    try:
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(saved), file=file, flush=True)
            return config_class.from_json_file(file.name)
    except Exception:
        return None


def outcomes(config_class, settings, size):
    """Of the config in full, with its defaults left out, and as its settings were written."""
    config = config_class(**copy.deepcopy(settings))
    written = settings | {"model_type": config.model_type}
    truths, verdicts = {}, []
    for saved in (in_full(config), without_defaults(config), written):
        found = size(saved)
        if found is None:
            verdicts.append("refused")
        elif (loaded := load(config_class, saved)) is None:
            verdicts.append("no oracle: its class cannot load it")
        else:
            # What is left out may follow from what is kept, and then this is another model.
            key = loaded.to_json_string(use_diff=False)
            if key not in truths:
                truths[key] = elements_per_token(loaded)
            verdicts.append(
                "right" if found == truths[key] else f"wrong: {found}, not {truths[key]}"
            )
    return verdicts


def sweep(default, size):
    if size(in_full(default) | {"is_decoder": True}) is None and default.model_type not in REPAIRS:
        return ["refused"] * 3
    failure = None
    for settings in variants(default):
        try:
            return outcomes(type(default), settings, size)
        except Exception as error:  # transformers cannot build or run this one.
            failure = error
    return [f"no oracle: {failure!r:.80}"] * 3


def test_every_class_is_right_or_refused(size):
    results = {}
    for name in sorted(TYPES):
        try:
            whole = transformers.CONFIG_MAPPING[name]()
            text = whole.get_text_config()
        except Exception:  # It has no defaults, or several text models.
            results[name] = ["no oracle" if size({"model_type": name}) else "refused"]
            continue
        # The class's own depth and width, however it is saved, and inside its multimodal config.
        forms = [in_full(whole), without_defaults(text)]
        loaded = load(type(text), forms[1])
        if loaded is None or in_full(loaded) != in_full(text):
            forms[1] = in_full(text)
        if text is not whole and "text_config" in forms[0]:
            forms[1] = forms[0] | {"text_config": forms[1]}
        sizes = {size(form) for form in forms} - {None}
        if len(sizes) > 1:
            results[f"{name} by default"] = [f"wrong: both of {sizes}"]
        if text.model_type not in results:
            results[text.model_type] = sweep(text, size)

    counts = collections.Counter(v.split(":")[0] for found in results.values() for v in found)
    print(dict(counts))
    for name, found in results.items():
        if set(found) != {"right"}:
            print(name, *dict.fromkeys(found), sep=", ")
    assert {name: found for name, found in results.items() if "wrong" in str(found)} == {}
    assert counts["right"] > 0.75 * counts.total(), counts


@pytest.mark.parametrize(("name", "settings"), SPELLINGS, ids=[name for name, _ in SPELLINGS])
def test_other_spellings_are_right(name, settings, size):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    found = outcomes(transformers.CONFIG_MAPPING[name], {"num_hidden_layers": 6} | settings, size)
    assert set(found) == {"right"}
