"""Which models may select kvferry's attention, and the masks that they are given.

transformers lets any model select any registered name, even a model that will never call it.
"""

import functools
import sys
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from .._compatibility import check_parameters

NAME = "kvferry"

# By the type of a model's config, which is all that a mask function is told.
_takes_bool_masks: dict[type, bool] = {}
# The `is_causal` of all layers with that type of config, or None if they differ.
_are_layers_causal: dict[type, bool | None] = {}


def refusal(owner: Any, reason: str) -> ValueError:
    return ValueError(
        f'{type(owner).__name__} cannot use attn_implementation="{NAME}": {reason}. '
        'Use "sdpa" or "eager" for it'
    )


def _has_own_attention(model: Any) -> bool:
    """Judged by the file that defines it, because its layers may not be built yet."""
    file = type(model).__module__
    names = vars(sys.modules[file]) if file in sys.modules else {}
    if any(name.endswith("_ATTENTION_CLASSES") for name in names):
        return True
    if any(isinstance(each, AttentionInterface) for each in names.values()):
        return False
    return any(
        "Attention" in name and each.__module__ == file and torch.nn.Module in each.__bases__
        for name, each in names.items()
        if isinstance(each, type)
    )


class _IndexerConfig:
    """A model's config, in which kvferry's attention goes by the name of eager attention."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        # While it is being copied or loaded, it has no config.
        found = getattr(vars(self).get("_config"), name)
        return "eager" if name == "_attn_implementation" and found == NAME else found


def _adapt_layers(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "is_causal") and hasattr(module, "config"):
            kind, flag = type(module.config), bool(module.is_causal)
            _are_layers_causal[kind] = flag if _are_layers_causal.get(kind, flag) == flag else None
        # An indexer that chooses blocks passes on their padding only to eager attention and SDPA.
        indexer: Any = getattr(module, "indexer", None)
        config = getattr(indexer, "config", None)
        if hasattr(indexer, "block_size") and isinstance(config, PreTrainedConfig):
            indexer.config = _IndexerConfig(config)


def _admit(model: Any) -> None:
    if _has_own_attention(model):
        raise refusal(model, "it has attention of its own, outside AttentionInterface")
    # A model that serves neither may do arithmetic on its mask, as DeepSeek V4 does.
    takes_bools = model._supports_sdpa or model._supports_flash_attn
    kind = type(model.config)
    _takes_bool_masks[kind] = _takes_bool_masks.get(kind, True) and takes_bools
    _adapt_layers(model)


def check_models() -> None:
    """From now on, a model is checked when it is built with kvferry's attention or switches to it.

    transformers has no hook for that, so two methods are wrapped. Other names pass through.
    """
    for name, expected in [
        ("get_correct_attn_implementation", "self, requested_attention, is_init_check"),
        ("post_init", "self"),
    ]:
        check_parameters("transformers", PreTrainedModel, name, expected)
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choose_and_check(self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = choose(self, *arguments, **keywords)
        if chosen == NAME:
            _admit(self)
        return chosen

    @functools.wraps(finish)
    def finish_and_adapt(self: Any) -> None:
        finish(self)
        if self.config._attn_implementation == NAME:
            _adapt_layers(self)

    PreTrainedModel.get_correct_attn_implementation = choose_and_check
    PreTrainedModel.post_init = finish_and_adapt


def make_mask(*, q_length: int, kv_length: int, config: Any = None, **settings: Any) -> Any:
    """Bools, or None where `is_causal` says it all. Any other model gets eager's additive mask."""
    settings |= {"q_length": q_length, "kv_length": kv_length}
    if not _takes_bool_masks.get(type(config), False):
        return eager_mask(**settings | {"allow_is_bidirectional_skip": False})
    if q_length != 1:
        # Some models set `is_causal` wrongly, so it is trusted only if it agrees with this mask.
        is_causal = _are_layers_causal.get(type(config))
        if is_causal is not False:
            settings["allow_is_bidirectional_skip"] = False
        # With no mask the last query owns the last key, which is not so in a static cache.
        if is_causal is not True or q_length != kv_length:
            settings["allow_is_causal_skip"] = False
    return sdpa_mask(**settings)
