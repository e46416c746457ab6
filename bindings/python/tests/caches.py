"""Small caches in NumPy for the tests of codecs and files."""

import numpy as np
from packed_reader import BF16, E4M3, E5M2

import kvferry

AXES = "block layer kv token head dim"
TYPES = [BF16, np.float16, E4M3, E5M2]
LOSSY = [("int8", dtype) for dtype in TYPES[:2]] + [("int4", dtype) for dtype in TYPES]
ALL = [("lossless", dtype) for dtype in TYPES] + LOSSY


def realistic(shape, dtype=BF16, seed=0):
    """Each channel has a scale and an offset of its own."""
    random = np.random.default_rng(seed)
    scales, offsets = np.exp(random.normal(size=shape[-1]) / 2), random.normal(size=shape[-1])
    return (random.normal(size=shape) * scales + offsets).astype(dtype)


def bits(values):
    return values.view(f"u{values.itemsize}")


def random_bits(shape, dtype=BF16, seed=0):
    values = np.empty(shape, dtype)
    bits(values)[:] = np.random.default_rng(seed).integers(1 << 16, size=shape)
    return values


def pack(values, codec):
    pool = kvferry.Pool(values, AXES)
    buffer = np.full((len(values), pool.block_bytes(codec)), 0xA5, np.uint8)
    packed = kvferry.Pool.like(pool, codec=codec, buffer=buffer)
    kvferry.transfer(pool, packed, range(len(values)), range(len(values)))
    return packed, buffer


def unpack(packed, like, blocks=None):
    values, ids = np.zeros_like(like), range(len(like))
    kvferry.transfer(packed, kvferry.Pool(values, AXES), blocks or ids, ids)
    return values
