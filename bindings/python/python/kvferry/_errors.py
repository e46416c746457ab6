class RangeError(IndexError, ValueError):
    """An id, a layer, a head or a size lies outside its limits."""
