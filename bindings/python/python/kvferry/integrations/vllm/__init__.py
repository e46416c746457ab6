"""vLLM's offloading to the host, moved and packed by kvferry.

In `kv_connector_extra_config`, give `"spec_module_path": "kvferry.integrations.vllm"` and
`"spec_name": "KvferrySpec"`, or `"KvferryTieringSpec"` in place of `TieringOffloadingSpec`.
Both also take `"codec"`, which is "lossless", "int8" or "int4".
"""

from .._compatibility import check_version

check_version("vllm")

from ._specs import KvferrySpec, KvferryTieringSpec

__all__ = ["KvferrySpec", "KvferryTieringSpec"]
