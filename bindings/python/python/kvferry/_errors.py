class RangeError(IndexError, ValueError):
    """An id, a layer, a head or a size lies outside its limits."""


class DoesNotFit(MemoryError):
    """A lossless block shrank too little, and its pool's spill area was full. `block` is its id."""

    def __init__(self, message: str, block: int) -> None:
        super().__init__(message, block)
        self.block = block

    def __str__(self) -> str:
        return str(self.args[0])
