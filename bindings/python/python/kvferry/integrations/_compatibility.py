"""Start-up checks that an engine is one that an adapter was written for."""

import importlib.metadata
import inspect
import os
import warnings
from typing import Any

TESTED = {
    "vllm": ("0.35.0", "0.36.0"),
    "sglang": ("1.0.1",),
    "lmcache": ("0.5.7.post1",),
    "transformers": ("5.17.0", "5.27.1"),
    "nixl": ("1.5.2",),
}
_OVERRIDE = "KVFERRY_UNTESTED_ENGINE"


class IncompatibleEngine(RuntimeError):
    def __init__(self, engine: str, problem: str) -> None:
        super().__init__(
            f"kvferry was tested with {engine} {' and '.join(TESTED[engine])}, "
            f"but in the installed {importlib.metadata.version(engine)} {problem}"
        )


def _series(version: str) -> tuple[int, int]:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def check_version(engine: str, *, is_strict: bool = True) -> None:
    """An engine can change what its bytes mean, and leave every signature as it was."""
    tested = [_series(version) for version in TESTED[engine]]
    if min(tested) <= _series(importlib.metadata.version(engine)) <= max(tested):
        return
    problem = "the interface may have changed"
    if is_strict and os.environ.get(_OVERRIDE) != "1":
        raise IncompatibleEngine(engine, f"{problem}; set {_OVERRIDE}=1 to try it anyway")
    warnings.warn(str(IncompatibleEngine(engine, problem)), stacklevel=2)


def check_parameters(engine: str, owner: Any, name: str, expected: str) -> None:
    """`expected` lists the parameters of `owner.name`, or the fields of that class."""
    if not hasattr(owner, name):
        raise IncompatibleEngine(engine, f"{owner.__name__}.{name} is missing")
    found = ", ".join(inspect.signature(getattr(owner, name)).parameters)
    if found != expected:
        raise IncompatibleEngine(
            engine, f"{owner.__name__}.{name} takes ({found}), not ({expected})"
        )
