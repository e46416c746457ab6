"""Reads a packed block as docs/packed-format.md says, and shares nothing with the kernels."""

import struct

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
LANE, ROW, ELEMENT = np.indices((32, 4, 8))
TOKEN, CHANNEL = 4 * (LANE // 8) + ROW, 8 * (LANE % 8) + ELEMENT


def bytes_of(tile):
    return tile[512 * (ROW // 2) + 16 * LANE + 8 * (ROW % 2) + ELEMENT]


def nibbles_of(plane):
    return plane[16 * LANE + 4 * ROW + ELEMENT % 4] >> (4 * (ELEMENT // 4)) & 15


def lossless(tile, overflow):
    first, count = map(int, tile[1536:1538])
    if first == 0:
        assert not tile[1536:].any()
        whole = np.concatenate([tile[:1536], overflow]).view(BF16)
        return whole[256 * ROW + 8 * LANE + ELEMENT]
    kept, codes = bytes_of(tile).astype(int), nibbles_of(tile[1024:])
    exponents = np.where(codes == 0, 0, codes + first - 1)
    exponents[codes == 15] = tile[1538 : 1538 + count]
    assert not tile[1538 + count :].any()
    return (kept >> 7 << 15 | exponents << 7 | kept & 127).astype(np.uint16).view(BF16)


def int8(tile, dtype):
    codes, largest = bytes_of(tile).view(np.int8), np.float32(ml_dtypes.finfo(dtype).max)
    with np.errstate(over="ignore"):
        values = codes * tile[1024:].view(BF16).astype(np.float32)[TOKEN]
    return np.where(codes == -128, np.nan, values.clip(-largest, largest)).astype(dtype)


def int4(tile, dtype, is_keys):
    ends = tile[512:].view(dtype).astype(np.float32).reshape(-1, 2)[CHANNEL if is_keys else TOKEN]
    least, greatest = ends[..., 0], ends[..., 1]
    step = np.maximum((greatest / 2 - least / 2) * np.float32(1 / 15), np.float32(2**-126))
    with np.errstate(over="ignore"):
        values = (least / 2 + nibbles_of(tile).astype(np.float32) * step) * 2
    return np.minimum(values, greatest).astype(dtype)


def read(block):
    """Each layer's keys and any values, as [token, head, dim], from the bytes in use."""
    layers, at, tiles, length = [], 0, 0, 1
    while at < length:
        magic, version, codec, element, length, tokens, *shapes = struct.unpack_from(
            "<4sBBHII4H", block, at
        )
        assert (magic, version) == (b"KVFP", 1)
        at, dtype, halves = at + 32, {1: np.float16, 2: BF16}[element], []
        for is_keys, (heads, dim) in ((True, shapes[:2]), (False, shapes[2:])):
            rows, columns = -(-tokens // 16), -(-dim // 64)
            half = np.zeros((16 * rows, heads, 64 * columns), dtype)
            size = {1: 1568, 2: 1056, 3: 768 if is_keys else 576}[codec]
            for head, row, column in np.ndindex(heads, rows, columns):
                tile, overflow = block[at : at + size], block[length + 512 * tiles :][:512]
                if codec == 1:
                    values = lossless(tile, overflow)
                else:
                    values = int8(tile, dtype) if codec == 2 else int4(tile, dtype, is_keys)
                half[16 * row + TOKEN, head, 64 * column + CHANNEL] = values
                at, tiles = at + size, tiles + 1
            halves += [half[:tokens, :, :dim]] * (heads != 0)
        layers.append(halves)
    return layers
