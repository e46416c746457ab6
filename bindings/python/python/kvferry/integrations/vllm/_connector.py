"""What vLLM's connector knows, and does not pass to a spec.

A spec is shown its pages only as bytes. The connector that calls it has each layer's type and
shape in its arguments, so they are read from its frame. A connector class of our own would get them
too, but every user would then have to change the configuration line.
"""

import inspect
import traceback
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector

from .._compatibility import IncompatibleEngine


def _calls(method: str) -> list[dict[str, Any]]:
    """The variables of each connector whose `method` is running, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame.f_locals for frame in frames if frame.f_code.co_name == method)
    return [each for each in calls if isinstance(each.get("self"), KVConnectorBase_V1)]


class Engine(NamedTuple):
    config: Any
    cache: Any
    has_other_connectors: bool

    @classmethod
    def of_caller(cls) -> "Engine | None":
        """None unless the connector is making its spec."""
        calls = _calls("__init__")
        if not calls or not isinstance(calls[0]["self"], OffloadingConnector):
            return None
        has_others = any(each["self"] is not calls[0]["self"] for each in calls)
        return cls(calls[0]["vllm_config"], calls[0]["kv_cache_config"], has_others)

    def orders_loads(self, offloading: Any) -> bool:
        """Whether no work of the model's can still touch a block that is handed to a load.

        For a connector that consumes KV, the scheduler frees a block only when the steps that use
        it have ended. That leaves out the zeroing of new blocks, a draft model, which runs on after
        its step's output, the copy of a block that is hit in part, and HiSparse's reads.
        """
        hashed = offloading.cache.tokens_per_hash
        return bool(
            self.config.kv_transfer_config.is_kv_consumer
            and not self.has_other_connectors
            and not self.cache.needs_kv_cache_zeroing
            and self.config.speculative_config is None
            and all(group.tokens_per_block == hashed for group in offloading.groups)
            and self.cache.hisparse_host_num_blocks is None
        )


def registered_views() -> dict[str, Any]:
    """Each layer's cache, as [kernel block, head, token, content], while it is being registered."""
    for call in _calls("register_kv_caches"):
        return dict(call["kv_caches"])
    raise IncompatibleEngine("vllm", "the worker is made outside register_kv_caches")
