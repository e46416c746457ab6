"""Decode and small scattered pieces, beside CUDA C++ kernels that do nothing but touch their bytes.

Those kernels show how fast the memory system can serve such accesses at all. They need CuPy.
"""

import functools
from typing import Any

import cupy
import torch
from caches import normal
from decode import BATCHES, DIM, HEADS, KV_HEADS, Call, copies_for, in_turn, integers, scatter
from graph_timing import microseconds

import kvferry

SOURCE = """
// Blocks take turns on 16 KiB of a page at a time.
extern "C" __global__ void read_pages(const uint4* cache, const int* table, int pages,
                                      int page_vectors, unsigned* sink) {
  const int parts = page_vectors / 1024;
  unsigned seen = 0;
  for (int task = blockIdx.x; task < pages * parts; task += gridDim.x) {
    const uint4* part = cache + (size_t)table[task / parts] * page_vectors + task % parts * 1024;
    uint4 vectors[4];
    for (int at = 0; at < 4; ++at) vectors[at] = __ldg(part + at * 256 + threadIdx.x);
    for (int at = 0; at < 4; ++at)
      seen ^= vectors[at].x ^ vectors[at].y ^ vectors[at].z ^ vectors[at].w;
  }
  if (seen == 0x9e3779b9) *sink = seen;
}

extern "C" __global__ void copy_pieces(const uint4* src, uint4* dst, const int* from,
                                       const int* to, int pieces) {
  const int vectors = 72;
  for (int at = blockIdx.x * 256 + threadIdx.x; at < pieces * vectors; at += gridDim.x * 256)
    dst[(size_t)to[at / vectors] * vectors + at % vectors] =
        __ldg(src + (size_t)from[at / vectors] * vectors + at % vectors);
}
"""
THREADS, PIECE_ELEMENTS = 256, 576
BLOCKS_PER_SM = (2, 4, 8, 32, 256)


@functools.cache
def kernel(name: str) -> Any:
    return cupy.RawKernel(SOURCE, name)


def launch(name: str, blocks_per_sm: int, *arguments: Any) -> None:
    """On PyTorch's current stream. The arguments are tensors and integers."""
    blocks = blocks_per_sm * torch.cuda.get_device_properties().multi_processor_count
    raw = [
        cupy.int32(each) if isinstance(each, int) else cupy.uint64(each.data_ptr())
        for each in arguments
    ]
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        kernel(name)((blocks,), (THREADS,), tuple(raw))


def best_and_ours(peers: list[Call], ours: Call, calls: int) -> tuple[float, float]:
    for call in [*peers, ours]:
        call()
    *theirs, own = microseconds([*peers, ours], calls)
    return min(theirs), own


def decode(batch: int, keys: int, dtype: Any) -> tuple[float, float]:
    pages, table = scatter(normal(batch, keys, KV_HEADS, 2 * DIM), 16)
    pages, q, sink = pages.to(dtype), normal(batch, HEADS, 1, DIM), integers([0])
    lengths, copies = integers([keys] * batch), copies_for(pages.nbytes)

    def read(blocks_per_sm: int, cache: Any) -> None:
        launch("read_pages", blocks_per_sm, cache, table, len(cache), cache[0].nbytes // 16, sink)

    def attend(cache: Any) -> Any:
        k, v = cache.transpose(1, 2).chunk(2, -1)
        return kvferry.attention(q, k, v, key_lengths=lengths, block_table=table)

    peers = [in_turn(functools.partial(read, blocks), pages, copies) for blocks in BLOCKS_PER_SM]
    return best_and_ours(peers, in_turn(attend, pages, copies), max(copies, 2))


def pieces(count: int) -> tuple[float, float, float]:
    """The times of a plain copy, of the peer and of kvferry."""
    src, dst = normal(2 * count, 1, PIECE_ELEMENTS), normal(2 * count, 1, PIECE_ELEMENTS)
    ids = [torch.randperm(2 * count, device="cuda")[:count].int() for _ in range(2)]
    nbytes = src[0].nbytes
    sources = src.data_ptr() + nbytes * ids[0].long()
    destinations = dst.data_ptr() + nbytes * ids[1].long()
    ours = functools.partial(kvferry.copy_raw, sources, destinations, nbytes)
    peers: list[Call] = [
        functools.partial(launch, "copy_pieces", blocks, src, dst, *ids, count)
        for blocks in BLOCKS_PER_SM
    ]
    for call in (peers[0], ours):
        dst.zero_()
        call()
        assert dst[ids[1]].equal(src[ids[0]])
    (plain,) = microseconds([lambda: dst[:count].copy_(src[:count])], 2)
    return plain, *best_and_ours(peers, ours, 2)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}\n| Decode | Only reading, us | kvferry, us | Ratio |")
    for batch, keys in BATCHES:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            peer, ours = decode(batch, keys, dtype)
            print(f"| {batch}, {keys}, {dtype} | {peer:.1f} | {ours:.1f} | {peer / ours:.2f} |")
    print("| Pieces of 1,152 B | The peer, against a plain copy | kvferry | Ratio |")
    for count in (62_464, 262_144):
        plain, peer, ours = pieces(count)
        print(f"| {count} | {plain / peer:.2f} | {plain / ours:.2f} | {peer / ours:.2f} |")


if __name__ == "__main__":
    main()
