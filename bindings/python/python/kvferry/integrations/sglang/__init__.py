"""SGLang's hierarchical cache, moved by kvferry. Set `SGLANG_PLUGINS=kvferry` to turn it on."""

import os

__all__ = ["register"]


def register() -> None:
    """The plug-in's entry point. By default, SGLang calls every one that is installed."""
    if "kvferry" not in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        return
    try:
        from .._compatibility import check_version

        check_version("sglang")
        from ._hooks import add_hooks

        add_hooks()
    except Exception as error:
        # SGLang would log an Exception, and start without the plug-in that was asked for.
        raise SystemExit(f"SGLANG_PLUGINS names kvferry, which cannot start: {error}") from error
