"""Rank 0 sends two of its four heads to rank 1, which has larger blocks. At the end, it dies."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import kvferry
from kvferry.integrations import distributed

TOKENS, BLOCKS, HEADS = 100, ([9, 2, 7, 0, 4, 8, 3], [2, 0]), range(1, 3)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KV = torch.randn(3, 10, 16, 4, 2, 64, generator=torch.manual_seed(0)).to(DEVICE, torch.bfloat16)
# One tile does not shrink.
KV[1, 7, :, 1, 0, ::2] *= 2.0**-50
AXES = "layer block token head kv dim"
# Each codec's greatest error, and how many times smaller its chunks are at least.
CODECS = {None: (0, 1), "lossless": (0, 1.2), "int8": (0.06, 2), "int4": (0.5, 2.9)}


def sender():
    pool = kvferry.Pool(KV, AXES)
    for codec, (_, gain) in CODECS.items():
        nbytes = distributed.send(pool, BLOCKS[0], TOKENS, 1, heads=HEADS, codec=codec)
        assert KV[:, :7, :, :2].nbytes / nbytes >= gain
    with pytest.raises(IndexError, match="a block id is 10, but must be from 0 to 9"):
        distributed.send(pool, [10], 1, 1)
    with pytest.raises(ValueError, match="head is 2 on rank 1, but 4 here"):
        distributed.send(pool, BLOCKS[0], TOKENS, 1)

    messages, isend = [], dist.isend

    def dying(*arguments):
        # Two chunks and the size of the third get through.
        if len(messages) == 5:
            messages[-1].wait()
            os._exit(7)
        messages.append(isend(*arguments))
        return messages[-1]

    dist.isend = dying
    distributed.send(pool, BLOCKS[0], TOKENS, 1, heads=HEADS, codec="lossless")


def receiver():
    cache = torch.zeros(3, 3, 64, 2, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    pool, sent = kvferry.Pool(cache, AXES), KV[:, BLOCKS[0], :, 1:3].flatten(1, 2)

    def check(tokens, error):
        found = cache[:, BLOCKS[1]].flatten(1, 2)
        assert (found[:, :tokens].float() - sent[:, :tokens]).abs().max() <= error
        assert not found[:, tokens:].any() and not cache[:, 1].any()
        cache.zero_()

    for error, _ in CODECS.values():
        distributed.receive(pool, BLOCKS[1], TOKENS, 0)
        check(TOKENS, error)
    with pytest.raises(ValueError, match="head is 4 on rank 0, but 2 here"):
        distributed.receive(pool, BLOCKS[1], TOKENS, 0)
    with pytest.raises(distributed.PeerLost, match="rank 0 was lost after 64 of 100") as lost:
        distributed.receive(pool, BLOCKS[1], TOKENS, 0)
    check(lost.value.tokens, 0)


if __name__ == "__main__":
    rank = int(sys.argv[1])
    distributed._CHUNK_BYTES = 2 * KV[:, 0, :, :2].nbytes
    dist.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
    (sender, receiver)[rank]()
