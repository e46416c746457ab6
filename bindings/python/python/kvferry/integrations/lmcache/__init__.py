"""The transfers of LMCache's server, by kvferry. `LMCACHE_DEVICE_BACKEND=kvferry` turns it on."""

import os
from typing import Any

from lmcache.v1.platform.devices.cuda import CudaDeviceSpec

from .._compatibility import check_version

__all__ = ["KvferryDeviceSpec"]


class KvferryDeviceSpec(CudaDeviceSpec):
    """The plug-in's entry point: LMCache's CUDA back end, but for the direct copy."""

    @property
    def backend_name(self) -> str:
        return "kvferry"

    def is_available(self) -> bool:
        # LMCache refuses to start if two back ends are available for one device.
        if os.environ.get("LMCACHE_DEVICE_BACKEND", "").strip().lower() != self.backend_name:
            return False
        # An error here stops LMCache, whereas one from `get_ops` is only logged.
        check_version("lmcache")
        self.ops_cls.check_interface()
        return bool(super().is_available())

    @property
    def ops_cls(self) -> Any:
        from ._ops import KvferryDeviceOps

        return KvferryDeviceOps
