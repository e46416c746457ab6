"""Reads a packed block. It follows docs/packed-format.md, and shares no code with the library."""

import ml_dtypes
import numpy as np

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TYPES = {1: np.float16, 2: BF16, 3: np.float32, 4: E4M3, 5: E5M2}
# The words of a lane, and the bits of the mantissa.
LOSSLESS = {BF16: (9, 7), np.float16: (12, 10), E4M3: (5, 3), E5M2: (4, 2)}
LANE, ROW, K = np.indices((32, 4, 8))
TOKEN, CHANNEL = LANE // 8 * 4 + ROW, LANE % 8 * 8 + K
ROTATION = np.array([[(-1) ** (c & d).bit_count() for d in range(64)] for c in range(64)])
SIGNS = np.array([1 - 2 * (0x6A09E667F3BCC908 >> c & 1) for c in range(64)])


def checksum(data, headers, number, overflows):
    words = data.view("<u4").tolist()
    words += [0] * (512 - len(words)) + headers + [2 * number + overflows]
    total = sum(word * ((4 * i * 0x9E3779B9 + 0x7F4A7C15) % 2**32) for i, word in enumerate(words))
    return total * 0xBF58476D1CE4E5B9 % 2**64 >> 33 << 1 | overflows


def by_token(lanes):
    tile = np.zeros((16, 64), lanes.dtype)
    tile[TOKEN, CHANNEL] = lanes
    return tile


def of_lanes(data):
    """Each lane's bytes in some planes."""
    return np.hstack([data[at : at + 512].reshape(32, -1) for at in range(0, len(data), 512)])


def lossless(data, dtype):
    count, mantissa_bits = LOSSLESS[dtype]
    words = of_lanes(data[: 128 * count]).reshape(32, count, 4).astype(int)

    def bit(word):
        return words[LANE, word, K % 4] >> (2 * ROW + K // 4) & 1

    if dtype in (BF16, np.float16):
        low = words[LANE, 2 * ROW + K // 4, K % 4]
        sign, mantissa = low >> 7, low & 127
        if dtype == np.float16:
            sign, mantissa = bit(10), low | bit(8) << 8 | bit(9) << 9
    elif dtype == E4M3:
        sign, mantissa = np.divmod(words[LANE, ROW, K % 4] >> K // 4 * 4 & 15, 8)
    else:
        sign, mantissa = bit(2), bit(0) | bit(1) << 1
    string, channels, tokens = np.split(data[128 * count :], [240, 256])
    ones = np.flatnonzero(np.unpackbits(string.reshape(30, 8)[:, ::-1]))[:1024]
    distance = (np.diff(ones, prepend=-1) - 1).reshape(32, 4, 8)
    base = tokens[TOKEN].astype(int) + (
        (channels[CHANNEL // 4] >> CHANNEL % 4 * 2 & 3) << (string[232] & 1)
    )
    above = np.where(distance == 11, 0, base + distance)
    exponent = np.where(bit(count - 1), base - 1 - distance, above) % 256
    size = np.dtype(dtype).itemsize
    bits = sign << 8 * size - 1 | exponent << mantissa_bits | mantissa
    return by_token(bits.astype(f"u{size}")).view(dtype)


def codes(data, widths):
    ends = np.cumsum(widths)
    counts = np.tile(np.diff(ends[7::8] // 8, prepend=0), 4)
    lanes = [lane for word in range(8) for lane in range(32) if word < counts[lane]]
    words = data[: 4 * len(lanes)].reshape(-1, 4)[np.argsort(lanes, kind="stable")]
    strings = words.reshape(4, -1, 4).transpose(0, 2, 1).reshape(16, -1)
    bits = np.unpackbits(strings, axis=1, bitorder="little")
    return np.stack([own @ 2 ** np.arange(own.shape[1]) for own in np.split(bits, ends[:-1], 1)], 1)


def values(data):
    width = (len(data) - 32) // 128
    sums = (2 * codes(data, [width] * 64) + 1 - 2**width) @ ROTATION
    return np.float32(sums) * np.float32(SIGNS) * data[-32:].view(BF16).astype(np.float32)[:, None]


def keys(data):
    words, nibbles, exponents = np.split(data[-176:], [128, 160])
    described = (
        words.view("<u2") | np.stack([nibbles & 15, nibbles >> 4], 1).ravel().astype(int) << 16
    )
    q, least, widths = described >> 13, (described & 8191) - 4096, np.full(64, 2)
    for _ in range((len(data) - 176) // 2 - 128):
        widths[np.where(widths < 8, q - 8 * widths, -99).argmax()] += 1
    step = np.float32((8 + q % 8) * 2.0 ** (q // 8 - 5)) / np.float32(2**widths - 1)
    step = ((step.view("u4") + 0xFFFF) >> 16 << 16).view("f4")
    order = np.argsort(
        [8 * (lane % 8) + 2 * (lane // 8) + at for lane in range(32) for at in (0, 1)]
    )
    scales = np.select([exponents == 0, exponents == 255], [0, np.nan], 2.0 ** (exponents - 127.0))
    levels = np.float32(least[order]) + np.float32(codes(data, widths[order])) * step[order]
    return levels * np.float32(scales)[:, None]


def tile_bytes(codec, coding, dtype):
    if coding == 1:
        return 128 * LOSSLESS[dtype][0] + 272
    if coding == 3:
        return 928 if codec == 2 else 544
    return 1072 if codec == 2 else 816 if np.dtype(dtype).itemsize == 2 else 704


class Block:
    def __init__(self, data):
        self.data = data = np.ascontiguousarray(data)
        self.header = data[:16].view("<u4").tolist()
        assert (data[:4].tobytes(), data[4]) == (b"KVFP", 2)
        self.codec, (layers, tiles) = data[5], self.header[2:]
        self.checksums = data[16 : 16 + 4 * tiles].view("<u4").tolist()
        self.start = -(-(16 + 4 * tiles + 16 * layers) // 32) * 32
        self.layers = (
            data[self.start - 16 * layers : self.start].view("<u4").reshape(-1, 4).tolist()
        )
        assert not data[16 + 4 * tiles : self.start - 16 * layers].any()

    def arrays(self):
        """The layer, kv, type, coding and `[tokens, heads, dim]` of each."""
        for number, layer in enumerate(self.layers):
            for kv, extents in enumerate(filter(None, layer[1:3])):
                code, coding = layer[3] >> 16 * kv & 255, layer[3] >> 16 * kv + 8 & 255
                dtype, rope = TYPES.get(code) or f"V{code - 128}", 64 * (coding >> 7)
                tokens, heads, dim = layer[0] & 0xFFFF, extents & 0xFFFF, extents >> 16
                yield number, kv, dtype, coding & 127, (tokens, heads, dim - rope)
                if rope:
                    yield number, kv, dtype, 0, (tokens, heads, rope)

    def sizes(self, dtype, coding, shape):
        """Of a head's tiles."""
        tokens, _, dim = shape
        if coding:
            return [tile_bytes(self.codec, coding, dtype)] * -(-tokens // 16) * -(-dim // 64)
        padded = -(-tokens * dim * np.dtype(dtype).itemsize // 16) * 16
        return [min(2048, padded - at) for at in range(0, padded, 2048)]

    def spill_area(self):
        """Where each overflow starts, by its tile's number."""
        size = max(
            1024 * np.dtype(dtype).itemsize - self.sizes(dtype, coding, shape)[0]
            for _, _, dtype, coding, shape in self.arrays()
            if coding == 1
        )
        count = (len(self.data) - self.overflow) // (4 + size) // 4 * 4
        owners = self.data[self.overflow :][: 4 * count].view("<u4").tolist()
        first = self.overflow + 4 * count
        return {owner - 0xB7000000: first + size * entry for entry, owner in enumerate(owners)}

    def tile(self, layer, dtype, coding, size):
        data, overflows = self.data[self.at : self.at + size], self.checksums[self.number] & 1
        extra = 1024 * np.dtype(dtype).itemsize - size if coding == 1 else 0
        start = self.spilled[self.number] if overflows and self.spilled else self.overflow
        data = np.concatenate([data, self.data[start : start + extra * overflows]])
        expected = checksum(data, self.header + layer, self.number, overflows)
        assert self.checksums[self.number] == expected
        self.at, self.overflow, self.number = self.at + size, self.overflow + extra, self.number + 1
        if overflows:
            return by_token(of_lanes(data).view(dtype).reshape(32, 4, 8))
        if coding < 2:
            return lossless(data, dtype) if coding else data
        largest = float(ml_dtypes.finfo(dtype).max)
        return (keys if coding == 2 else values)(data).clip(-largest, largest).astype(dtype)


@np.errstate(all="ignore")
def read(data, has_spill_area=False):
    """For each layer, its keys and any values as `[token, head, dim]`."""
    block = Block(data)
    block.at, block.number, layers = block.start, 0, [{} for _ in block.layers]
    block.overflow = block.at + sum(
        own[4][1] * sum(block.sizes(*own[2:])) for own in block.arrays()
    )
    block.spilled = has_spill_area and block.spill_area()
    for number, kv, dtype, coding, shape in block.arrays():
        (tokens, count, dim), heads = shape, []
        for _ in range(count):
            sizes = block.sizes(dtype, coding, shape)
            tiles = [block.tile(block.layers[number], dtype, coding, size) for size in sizes]
            if coding:
                rows = np.array(tiles).reshape(-1, -(-dim // 64), 16, 64).transpose(0, 2, 1, 3)
                heads.append(rows.reshape(16 * len(rows), -1)[:tokens, :dim])
            else:
                used = np.concatenate(tiles)[: tokens * dim * np.dtype(dtype).itemsize]
                heads.append(used.view(dtype).reshape(tokens, dim))
        layers[number].setdefault(kv, []).append(np.stack(heads, 1))
    return [[np.concatenate(parts, 2) for parts in layer.values()] for layer in layers]
