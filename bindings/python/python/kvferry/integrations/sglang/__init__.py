"""SGLang's hierarchical cache, moved and packed by kvferry.

`KVFERRY_SGLANG_CODEC=lossless` turns it on with that codec, and `SGLANG_PLUGINS=kvferry` with none.
"""

import os

from .._packing import CODECS

__all__ = ["register"]

CODEC_SETTING = "KVFERRY_SGLANG_CODEC"


def chosen_codec() -> str | None:
    codec = os.environ.get(CODEC_SETTING) or None
    if codec not in (None, *CODECS):
        raise ValueError(f"{CODEC_SETTING} is {codec!r}, but must be lossless, int8 or int4")
    return codec


def register() -> None:
    """The plug-in's entry point. By default, SGLang calls every one that is installed."""
    is_named = "kvferry" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(","))
    try:
        if chosen_codec() is None and not is_named:
            return
        from .._compatibility import check_version

        check_version("sglang")
        from ._hooks import add_hooks

        add_hooks()
    except Exception as error:
        # SGLang would log an Exception, and start without the plug-in that was asked for.
        raise SystemExit(f"kvferry's plug-in was asked for, but cannot start: {error}") from error
