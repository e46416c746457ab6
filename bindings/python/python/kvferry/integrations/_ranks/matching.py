"""Pairs a sender's offers with the receiver's calls: by id, and then in order."""

import math
import time
from collections import defaultdict
from typing import Any, NamedTuple

Id = int | str | None
# A refusal waits this long for the other side's call, which may never be made.
_REFUSAL_SECONDS = 60


class _Entry(NamedTuple):
    item: Any
    expiry: float


class Matcher:
    """Holds, for each id, the offers or the calls that have not met their counterpart."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[Id, bool], list[_Entry]] = defaultdict(list)

    def meet(self, request: Id, item: Any, is_offer: bool, is_refusal: bool = False) -> Any:
        """Returns the oldest counterpart. If there is none, `item` waits for one."""
        now = time.monotonic()
        self._keep(lambda entry: entry.expiry > now)
        if others := self._waiting.get((request, not is_offer)):
            return others.pop(0).item
        # With no id, only their order pairs the calls, so none may be forgotten.
        expiry = now + _REFUSAL_SECONDS if is_refusal and request is not None else math.inf
        self._waiting[request, is_offer].append(_Entry(item, expiry))
        return None

    def offers(self) -> list[Any]:
        entries = (each for (_, is_offer), each in self._waiting.items() if is_offer)
        return [entry.item for each in entries for entry in each]

    def withdraw(self, item: Any) -> None:
        self._keep(lambda entry: entry.item is not item)

    def _keep(self, is_kept: Any) -> None:
        for key, entries in list(self._waiting.items()):
            entries[:] = filter(is_kept, entries)
            if not entries:
                del self._waiting[key]
