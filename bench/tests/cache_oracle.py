"""The cache that a transformers model really builds, from a forward pass on the meta device."""

import importlib

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.initialization import no_init_weights

# A multiple of every indexer's pool.
TOKENS = 16


def signature(value):
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype, value.is_meta)
    return tuple(map(signature, value)) if isinstance(value, (list, tuple)) else value


class ShapesOnly(TorchDispatchMode):
    """Answers reads of a meta tensor, and remembers results, since meta kernels are slow Python."""

    results = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_meta = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if on_meta and op is torch.ops.aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 0
        if on_meta and torch.Tag.inplace in op.tags and torch.Tag.inplace_view not in op.tags:
            return args[0]
        if not on_meta or op.is_view or op._schema.is_mutable:
            return op(*args, **kwargs)
        key = (op, signature(args), signature(list(kwargs.items())))
        if key in self.results:
            shape, stride, dtype, _ = self.results[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.results[key] = signature(result)
        return result


def skip_experts(model):
    """Routing reads its scores, which a meta tensor lacks, and keeps nothing in the cache."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = lambda states, *args, **kwargs: states


def build(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # The text model of a multimodal one.
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    for name, model in vars(module).items():
        is_base = name.endswith("Model") and "PreTrained" not in name
        if is_base and getattr(model, "config_class", None) is type(config):
            return model._from_config(config, attn_implementation="eager")
    raise LookupError(f"{config.model_type} has no model of its own")


def elements_per_token(config):
    """Keys, values and indexer keys. A recurrent state does not grow, so it is left out."""
    with torch.device("meta"), torch.no_grad():
        with no_init_weights():
            model = build(config).eval()
        skip_experts(model)
        cache = transformers.DynamicCache(config=config)
        # MiniMax takes only a cache of its own class, and RecurrentGemma returns none.
        given = {} if config.model_type == "minimax" else {"past_key_values": cache}
        with ShapesOnly():
            ids = torch.zeros(1, TOKENS, dtype=torch.long)
            output = model(input_ids=ids, use_cache=True, **given)
    if output.get("past_key_values") is not None:
        cache = output.past_key_values
    total = 0
    for layer in cache.layers:
        for states in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if states is not None and states.numel():
                total += states.numel() // states.shape[-2]
        for states in getattr(layer, "compressed_states", {}).values():
            total += states.numel() // TOKENS
    return total
