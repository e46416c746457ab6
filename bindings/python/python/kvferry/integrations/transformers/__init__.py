"""For transformers: `OffloadedCache` and, once imported, `attn_implementation="kvferry"`."""

from .._compatibility import check_version

# A new release comes every week, and none of them decides what the bytes on the host mean.
check_version("transformers", is_strict=False)

from ._attention import register as _register
from ._cache import OffloadedCache

__all__ = ["OffloadedCache"]

_register()
