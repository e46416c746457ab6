"""Has vLLM check kvferry's settings before it loads the model.

vLLM makes its offloading spec only once the model is loaded and profiled, which can take many
minutes. It calls every installed plug-in, so this one does nothing until a setting names kvferry.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

_MODULE = "kvferry.integrations.vllm"


def _own_settings(transfer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    settings = transfer.get("kv_connector_extra_config") or {}
    if transfer.get("kv_connector") == "MultiConnector":
        for connector in settings.get("connectors", ()):
            yield from _own_settings(connector)
    elif settings.get("spec_module_path") == _MODULE:
        yield settings


def _spec_class(name: Any) -> Any:
    adapter = importlib.import_module(_MODULE)
    if name not in adapter.__all__:
        names = " or ".join(map(repr, adapter.__all__))
        raise ValueError(f"spec_name is {name!r}, but must be {names}")
    return getattr(adapter, name)


def register() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_and_check(*arguments: Any, **keywords: Any) -> Any:
        config = create(*arguments, **keywords)
        transfer = config.kv_transfer_config
        for settings in _own_settings(vars(transfer) if transfer else {}):
            _spec_class(settings.get("spec_name")).check_settings(settings, config)
        return config

    EngineArgs.create_engine_config = create_and_check
