"""A cache that keeps on the GPU only the layer in use and the next."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._compatibility import check_parameters
from . import _files
from ._edits import ReadOnly, Watch
from ._host_tokens import Fetched, HostTokens, SideStream, allocate
from ._packed_tokens import PackedTokens

_CODECS = (None, "lossless", "int8", "int4")
# A smaller layer arrives in less time than the host needs to hand it from one stream to another.
_MIN_PREFETCH_BYTES = 2 << 20


class OffloadedLayer(DynamicLayer):
    """Reading `keys` or `values` loads the whole layer, as a copy that refuses edits."""

    def __init__(self, codec: str | None, is_contiguous: bool, **settings: Any) -> None:
        self._codec, self._is_contiguous = codec, is_contiguous
        self._host: HostTokens | PackedTokens | None = None
        self._fetched: Fetched | None = None
        self._watch: Watch | None = None
        super().__init__(**settings)
        self.cumulative_length = 0

    def __del__(self) -> None:
        self._take_fetched()

    def __getstate__(self) -> dict[str, Any]:
        self._check_edits()
        return vars(self) | {"_fetched": None, "_watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._host is not None:
            self.device = self._host.device

    def __deepcopy__(self, _: Any = None) -> "OffloadedLayer":
        """That is how a prompt's cache is used again. Only this layer passes through the GPU."""
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__() | {"_host": copy.deepcopy(self._host)})
        return twin

    # Two layers cannot append to the same host memory.
    __copy__ = __deepcopy__

    def _check_edits(self) -> None:
        if self._watch is not None:
            self._watch.check()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, half: int) -> Any:
        self._check_edits()
        if self._host is None:
            return None
        return ReadOnly.of(self._host.views(self._host.fetch(0), 0, self._host.tokens)[half])

    def _refuse_states(self, states: Any) -> None:
        if states is not None or self._host is not None:
            raise AttributeError("an offloaded layer's keys and values are set only by `update`")

    keys = property(lambda self: self._read(0), _refuse_states)
    values = property(lambda self: self._read(1), _refuse_states)

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        states = key_states, value_states
        self._host = PackedTokens(*states, self._codec) if self._codec else HostTokens(*states)
        self._halves = [(each.dtype, each.shape[1], each.shape[3]) for each in states]
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def start_fetch(self, room: int, streams: dict[Any, SideStream]) -> None:
        host = self._host
        if (
            host
            and host.nbytes >= _MIN_PREFETCH_BYTES
            and host.device.type == "cuda"
            and not self._fetched
        ):
            if host.device not in streams:
                streams[host.device] = SideStream(host.device)
            self._fetched = host.fetch(room, streams[host.device])

    def _take_fetched(self) -> Fetched | None:
        """Whether it is used or freed, the current stream must first wait for its load."""
        fetched, self._fetched = self._fetched, None
        if fetched is not None and fetched.work is not None:
            fetched.work.block_stream()
        return fetched

    def _first_kept(self, tokens: int) -> int:
        return 0

    def _first_visible(self, past: int) -> int:
        return 0

    def _check_fits(self, batch: int, keys: Any, values: Any) -> None:
        for states, (dtype, heads, dim) in zip((keys, values), self._halves, strict=True):
            shape = (batch, heads, keys.shape[2], dim)
            if (states.shape, states.dtype, states.device) != (shape, dtype, self.device):
                raise ValueError(
                    f"the new states are {tuple(states.shape)} of {states.dtype} on "
                    f"{states.device}, but must be {shape} of {dtype} on {self.device}"
                )

    def _append(self, host: HostTokens | PackedTokens, *states: Any) -> list[Any]:
        past, end, fetched = host.tokens, host.tokens + states[0].shape[2], self._take_fetched()
        if fetched is None or fetched.tokens < end:
            del fetched
            fetched = host.fetch(end - past)
        for place, new in zip(host.views(fetched, past, end), states, strict=True):
            place.copy_(new)
        host.store(fetched, self._first_kept(end), end)
        return host.views(fetched, self._first_visible(past), end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise ValueError("OffloadedCache keeps no gradients; use it under torch.no_grad()")
        self._check_edits()
        if self._host is None:
            self.lazy_initialization(key_states, value_states)
        assert self._host is not None
        self._check_fits(self._host.batch, key_states, value_states)
        states = self._append(self._host, key_states, value_states)
        self.cumulative_length += key_states.shape[2]
        if self._is_contiguous:
            states = [
                allocate(*each.shape, dtype=each.dtype, device=each.device).copy_(each)
                for each in states
            ]
        self._watch = Watch(states)
        return tuple(states)

    def to_tensors(self) -> dict[str, Any]:
        """Those of a file. Packed tokens stay as they are, so they are never rounded again."""
        self._check_edits()
        if self._host is None:
            return {}
        if isinstance(self._host, PackedTokens):
            tensors = self._host.to_tensors()
        else:
            keys, values = self._host.views(self._host.fetch(0), 0, self._host.tokens)
            tensors = {"keys": keys, "values": values}
        tensors["length"] = torch.tensor(self.cumulative_length)
        return {
            name: each.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, each in tensors.items()
        }

    def restore(self, tensors: dict[str, Any], device: Any) -> None:
        states = tensors["keys"].to(device), tensors["values"].to(device)
        self.lazy_initialization(*states)
        assert self._host is not None
        if isinstance(self._host, PackedTokens):
            self._host.restore(tensors)
        else:
            self._append(self._host, *states)
        self.cumulative_length = int(tensors["length"])

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        self._take_fetched()
        self._host, self._watch, self.is_initialized, self.cumulative_length = None, None, False, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}, but must be 0 or negative")
        if self._host is not None:
            self._take_fetched()
            end = max(self._host.tokens + int(tokens_to_remove), 0)
            self.cumulative_length -= self._host.tokens - end
            self._host.keep(self._first_visible(end), end)

    def batch_select_indices(self, indices: Any) -> None:
        if self._host is not None:
            self._take_fetched()
            self._host.select(torch.as_tensor(indices).cpu().numpy())

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._host is not None:
            self.batch_select_indices(np.arange(self._host.batch).repeat(repeats))


class OffloadedSlidingLayer(OffloadedLayer, DynamicSlidingWindowLayer):
    def _first_kept(self, tokens: int) -> int:
        return 0 if self.record_past else self._first_visible(tokens)

    def _first_visible(self, past: int) -> int:
        return max(past - int(self.sliding_window) + 1, 0)

    def crop(self, tokens_to_remove: int) -> None:
        if self.cumulative_length >= self.sliding_window and not self.record_past:
            raise RuntimeError("a full window can be cropped only after `activate_past_recording`")
        super().crop(tokens_to_remove)


class OffloadedCache(DynamicCache):
    """A `DynamicCache` whose layers live in pinned host memory, for inference.

    A layer of 2 MiB or more is loaded while the one before it runs, and only new tokens go back.
    Layers of full, sliding and chunked attention are offloaded. Others, such as those of linear
    attention, stay on the GPU, and printing the cache shows which.

    With a `codec`, which is "lossless", "int8" or "int4", each 16 tokens are packed on their way to
    the host. `host_bytes` shows what that saves.

    An offloaded layer's `keys` and `values` are read-only. It can be copied, `save` keeps it on
    disk, and under `torch.compile` each update runs outside the graph.
    """

    def __init__(self, config: Any, codec: str | None = None) -> None:
        if codec not in _CODECS:
            raise ValueError(f"codec is {codec!r}, but must be one of {_CODECS}")
        for owner, name, expected in [
            (DynamicLayer, "update", "self, key_states, value_states, args, kwargs"),
            (DynamicLayer, "get_mask_sizes", "self, query_length"),
            (
                cache_utils.Cache,
                "update",
                "self, key_states, value_states, layer_idx, args, kwargs",
            ),
        ]:
            check_parameters("transformers", owner, name, expected)
        super().__init__(config=config)
        # A model with attention of its own counts as eager, and may `view` the states in any shape.
        is_contiguous = config.get_text_config(decoder=True)._attn_implementation == "eager"
        offloaded = []
        for index, layer in enumerate(self.layers):
            if type(layer) is DynamicLayer:
                self.layers[index] = OffloadedLayer(codec, is_contiguous)
            elif type(layer) is DynamicSlidingWindowLayer:
                self.layers[index] = OffloadedSlidingLayer(
                    codec, is_contiguous, sliding_window=layer.sliding_window
                )
            else:
                continue
            offloaded.append(index)
        if not offloaded:
            raise ValueError(f"none of the config's layers can be offloaded: {self.layers}")
        self._next = dict(zip(offloaded, offloaded[1:] + offloaded[:1], strict=True))
        self._streams: dict[Any, SideStream] = {}
        self._codec, self._model = codec, _files.describe(config, self.layers)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes it to one safetensors file, packed if it is. `load` restores it exactly."""
        tensors: dict[str, Any] = {}
        for index, layer in enumerate(self.layers):
            if index not in self._next:
                raise ValueError(
                    f"layer {index} is a {type(layer).__name__}, but must be offloaded "
                    "to be saved; use torch.save"
                )
            tensors |= {f"{index}.{name}": each for name, each in layer.to_tensors().items()}
        _files.write(Path(path), {"codec": self._codec, "model": self._model}, tensors)

    @classmethod
    def load(cls, path: str | PathLike[str], config: Any, device: Any = "cuda") -> "OffloadedCache":
        """The cache that `save` wrote, for a model on `device`.

        A file that is short, damaged or of a model of another shape raises `ValueError`.
        """
        state, tensors = _files.read(Path(path), cls(config)._model)
        cache = cls(config, state["codec"])
        for index, layer in enumerate(cache.layers):
            own = {
                name.partition(".")[2]: each
                for name, each in tensors.items()
                if name.startswith(f"{index}.")
            }
            if own:
                layer.restore(own, device)
        return cache

    @property
    def host_bytes(self) -> int:
        """The host memory that its tokens fill."""
        hosts = (self.layers[index]._host for index in self._next)
        return sum(host.host_bytes for host in hosts if host)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": {}}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        following, tokens = self._next.get(layer_idx, layer_idx), key_states.shape[-2]
        # The first layer is fetched for the next step only while decoding: after a prompt it would
        # add to the peak of memory.
        if following > layer_idx or (following < layer_idx and tokens == 1):
            self.layers[following].start_fetch(tokens, self._streams)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def reorder_cache(self, beam_idx: Any) -> None:
        # Once, rather than in each layer.
        super().reorder_cache(beam_idx.cpu())
