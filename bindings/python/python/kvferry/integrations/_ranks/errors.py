"""The errors that both sides of a request raise."""

import kvferry

# Those that the peer raises as the same type, the narrower first.
_TYPES = (kvferry.RangeError, TimeoutError, MemoryError, TypeError, ValueError, RuntimeError)


class PeerLost(ConnectionError):
    """The other rank failed. On the receiver, just the first `tokens` have been written."""

    def __init__(self, peer: str, tokens: int, of: int) -> None:
        super().__init__(f"{peer} was lost after {tokens} of {of} tokens")
        self.tokens = tokens


class Withdrawn(Exception):
    """The sender gave up before it heard of the receiver, who may still meet its next try."""


def describe(error: BaseException) -> list[str]:
    kind = next((each for each in _TYPES if isinstance(error, each)), RuntimeError)
    return [kind.__name__, str(error) or type(error).__name__]


def from_peer(peer: str, described: list[str]) -> Exception:
    name, text = described
    kind = next((each for each in _TYPES if each.__name__ == name), RuntimeError)
    return kind(f"{peer} gave the request up: {text}")
