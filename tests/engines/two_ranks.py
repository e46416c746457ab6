"""One of two ranks. Both run each case that their input names, and mostly rank 0 sends."""

import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import kvferry
from kvferry.integrations import distributed
from kvferry.integrations._ranks import chunks, link, matching, memory

TRANSPORT, RANK, FOLDER = sys.argv[1], int(sys.argv[2]), sys.argv[3]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AXES = "layer block token head kv dim"
# A chunk then has 32 tokens of the usual cache.
chunks.CHUNK_BYTES = 1 << 17

# Rank 0's store would die with it, so this one is a file.
backend = "cpu:gloo,cuda:nccl" if TRANSPORT == "nccl" else "gloo"
dist.init_process_group(backend, f"file://{FOLDER}/store", rank=RANK, world_size=2)


def swap(value):
    """Gives the other rank's value, and so is a barrier too."""
    values = [None, None]
    dist.all_gather_object(values, value)
    return values[1 - RANK]


def meet(agent):
    return agent.add_remote_agent(swap(agent.get_agent_metadata()))


api, PEER = distributed, 1 - RANK
if TRANSPORT == "nixl":
    from kvferry.integrations import nixl as api

    PEER = meet(api.default_agent())


def values(seed, tokens=100, heads=4, dim=64, dtype=torch.bfloat16, layers=3):
    """As [layer, token, head, kv, dim]."""
    shape, generator = (layers, tokens, heads, 2, dim), torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).to(DEVICE)


class Cache:
    """Scattered blocks for the tokens of `kv`. Rank 1's are larger, and empty slots hold 7."""

    def __init__(self, kv, is_filled, device=DEVICE):
        size, self.tokens, self.kv = (16, 48)[RANK], kv.shape[1], kv.to(device)
        count = -(-self.tokens // size)
        self.blocks = random.Random(RANK).sample(range(count + 2), count)
        self.array = torch.full((len(kv), count + 2, size, *kv.shape[2:]), 7.0, device=device)
        self.array = self.array.to(kv.dtype)
        slots = [block * size + token for block in self.blocks for token in range(size)]
        self.slots, self.pool = slots[: self.tokens], kvferry.Pool(self.array, AXES)
        if is_filled:
            self.array.flatten(1, 2).view(torch.uint8)[:, self.slots] = self.kv.view(torch.uint8)

    def send(self, **options):
        return api.send(self.pool, self.blocks, self.tokens, PEER, **options)

    def receive(self, **options):
        api.receive(self.pool, self.blocks, self.tokens, PEER, **options)
        return self

    def call(self, codec=None, **options):
        return self.receive(**options) if RANK else self.send(codec=codec, **options)

    def check(self, tokens=None, error=0):
        """Just the first `tokens` have been written."""
        found, tokens = self.array.flatten(1, 2).float(), self.tokens if tokens is None else tokens
        expected = torch.full_like(found, 7)
        expected[:, self.slots[:tokens]] = self.kv[:, :tokens].float()
        assert (found - expected).abs().max() <= error
        assert (found[:, self.slots[tokens:]] == 7).all()


def usual(seed=0, **shape):
    return Cache(values(seed, **shape), is_filled=RANK == 0)


def exchange(seed=99, **options):
    cache = usual(seed)
    cache.call(**options)
    cache.check()


def case_each_codec_and_a_range_of_heads():
    kv = values(0)
    # One tile does not shrink.
    kv[1, 32:48, 1, 0, ::2] *= 2.0**-50
    codecs = {None: (0, 0.98), "lossless": (0, 1.2), "int8": (0.06, 1.95), "int4": (0.5, 2.8)}
    for codec, (error, gain) in codecs.items():
        if RANK == 0:
            nbytes = Cache(kv, True).send(heads=range(1, 3), codec=codec)
            assert kv[:, :, 1:3].nbytes * 112 / 100 / nbytes >= gain
        else:
            Cache(kv[:, :, 1:3], False).receive().check(error=error)


def case_two_shares_of_heads_fill_one_block():
    kv = values(1)
    cache = Cache(kv, RANK == 0)
    for heads in (range(2, 4), range(2)):
        cache.call(heads=heads, request="both")
    cache.check()


def case_fp8_no_tokens_and_a_host_pool():
    for codec in (None, "lossless"):
        cache = usual(dtype=torch.float8_e4m3fn)
        cache.call(codec)
        cache.check()
    empty = usual(tokens=0)
    assert empty.call() in (0, empty)
    for on_host in range(2):
        cache = Cache(values(2), RANK == 0, "cpu" if RANK == on_host else DEVICE)
        cache.call("lossless")
        cache.check()


def case_bits_that_do_not_shrink_arrive_too():
    bits = torch.randint(1 << 14, values(0).shape, generator=torch.manual_seed(0))
    cache = Cache(bits.short().view(torch.bfloat16), RANK == 0)
    cache.call("lossless")
    cache.check()


def case_mla_joined_with_an_indexer():
    for codec, error in ((None, 0), ("int8", 0.1)):
        kvs = values(3, heads=1, dim=576)[:, :, :, :1], values(4, 100, 1, 66, layers=2)[:, :, :, :1]
        latent, indexer = Cache(kvs[0], RANK == 0), Cache(kvs[1].to(torch.int8), RANK == 0)
        latent.pool = kvferry.Pool.join([latent.pool, indexer.pool])
        latent.call(codec)
        latent.check(error=error)
        indexer.check()


def case_a_state_for_each_block():
    arrays = [values(5, 12, 1, 64).view(3, 3, 4, 1, 2, 64), values(6, 3, 1, 5).float()[:, :, None]]
    own = [each if RANK == 0 else torch.zeros_like(each) for each in arrays]
    pool, call = (
        kvferry.Pool.join([kvferry.Pool(each, AXES) for each in own]),
        (api.send, api.receive),
    )
    with pytest.raises(ValueError, match="tokens is 7, but must be a multiple of 4"):
        call[RANK](pool, [2, 0], 7, PEER)
    call[RANK](pool, [2, 0], 8, PEER)
    assert all(a[:, ::2].equal(b[:, ::2]) for a, b in zip(own, arrays, strict=True))
    assert RANK == 0 or not any(each[:, 1].any() for each in own)


def case_packed_pools_at_both_ends():
    cache = usual(7)
    plain, packed = cache.pool, kvferry.Pool.like(cache.pool, codec="lossless")
    if RANK == 0:
        kvferry.transfer(plain, packed, cache.blocks, cache.blocks)
    cache.pool = packed
    cache.call("lossless")
    if RANK == 1:
        kvferry.transfer(packed, plain, cache.blocks, cache.blocks).wait()
        rest = cache.array[:, cache.blocks[-1], 100 % 48 :]
        assert not rest.any()
        rest.fill_(7)
        cache.check()


def case_a_split_token_axis():
    cache = usual(8)
    cache.pool = kvferry.Pool(
        cache.array.unflatten(2, (2, -1)), "layer block token token head kv dim"
    )
    cache.call()
    cache.check()


def case_a_refusal_on_either_side_fails_both():
    """The other rank calls before the refusal or after it, and the next request works."""
    refusals = [
        (0, IndexError, "a block id is 99, but must be from 0 to 8", {"blocks": [99] * 7}),
        (0, ValueError, "zstd", {"codec": "zstd"}),
        (0, ValueError, "timeout is 0, but must be over 0", {"timeout": 0}),
        (1, IndexError, "the end of the head range is 9", {"heads": range(5, 9)}),
        (1, ValueError, "block 1 is named twice", {"blocks": [1, 1, 2]}),
        (1, TypeError, "must list integers", {"blocks": [0.0, 1.0, 2.0]}),
        (1, ValueError, "tokens is 100 on the sender, but 99 on the receiver", {"tokens": 99}),
        (1, ValueError, "layer 0 is keys of 4 x 64 in bf16", {"heads": range(2)}),
    ]
    for number, (refuser, kind, words, wrong) in enumerate(refusals):
        for request in (None, number):
            cache = usual()
            arguments = {"blocks": cache.blocks, "tokens": 100, "request": request}
            arguments |= {("dst", "src")[RANK]: PEER} | (wrong if RANK == refuser else {})
            time.sleep(0.03 * (RANK == (number + (request is None)) % 2))
            with pytest.raises(kind, match=words):
                (api.send, api.receive)[RANK](cache.pool, **arguments)
            cache.check(0 if RANK else None)
            exchange(request=request)
    with pytest.raises(ValueError, match="keys of 4 x 64 in bf16 .* keys of 4 x 64 in f16"):
        usual(dtype=(torch.bfloat16, torch.float16)[RANK]).call()


def case_a_refusal_that_nobody_hears_is_forgotten():
    with mock.patch.object(matching, "_REFUSAL_SECONDS", 0):
        if RANK == 1:
            with pytest.raises(IndexError):
                usual().receive(request=5, heads=range(9))
        swap(None)
        exchange(request=5)


def case_64_requests_at_once_in_both_directions():
    def run(request):
        choose, is_sender = random.Random(request), request % 2 == RANK
        cache = Cache(values(request, choose.randrange(1, 200)), is_sender)
        codec = choose.choice([None, "lossless"])
        time.sleep(random.Random(f"{RANK} {request}").random() / 10)
        cache.send(request=request, codec=codec) if is_sender else cache.receive(request=request)
        cache.check()

    with mock.patch.object(memory, "allocate", wraps=memory.allocate) as allocate:
        with ThreadPoolExecutor(64) as threads:
            list(threads.map(run, random.Random(RANK).sample(range(64), 64)))
    # The buffers of both directions, and this direction's scratch if it is new.
    assert allocate.call_count <= 2 * link.WINDOW + 2


def case_a_second_call_with_no_id_is_refused():
    for caller in range(2):
        first, second = usual(1), usual(2)
        if RANK == caller:
            with ThreadPoolExecutor(1) as thread, waiting() as is_waiting:
                running = thread.submit(first.call)
                while not is_waiting.called:
                    time.sleep(0.01)
                with pytest.raises(ValueError, match="each must have an id of its own"):
                    second.call()
                swap(None)
                running.result()
        else:
            swap(None)
            first.call()
            with pytest.raises(ValueError, match="each must have an id of its own"):
                second.call()
        first.check()
        second.check(0 if RANK else None)
        exchange()


def waiting():
    return mock.patch.object(link.Link, "wait", autospec=True, side_effect=link.Link.wait)


def case_other_traffic_arrives_too():
    cache, message = usual(tokens=500), torch.arange(16, dtype=torch.uint8) * (1 - RANK)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(cache.call)
        for _ in range(20):
            (dist.send, dist.recv)[RANK](message, 1 - RANK)
        running.result()
    cache.check()
    assert message.tolist() == list(range(16))


def third_chunk(method, action):
    """Does `action` with the arguments of the third call of a method of `Request`, and after it."""
    real, calls = getattr(chunks.Request, method), []

    def patched(*arguments):
        calls.append(real(*arguments))
        if len(calls) == 3:
            action(*arguments)
        return calls[-1]

    return mock.patch.object(chunks.Request, method, patched)


def case_a_damaged_or_foreign_chunk_is_not_written():
    def flip(_request, _first, buffer, _stamp):
        buffer[5000] ^= 4
        torch.get_device_module(DEVICE).synchronize()

    def restamp(request, first, buffer, stamp):
        request.pack(first, buffer, stamp ^ 1)

    for action in (flip, restamp):
        for codec in (None, "lossless"):
            cache = usual(tokens=200)
            with third_chunk("pack", action):
                with pytest.raises(ValueError, match="chunk from token 64 was damaged"):
                    cache.call(codec)
            cache.check(64 if RANK else None)
    exchange()


def case_nothing_but_the_request_is_on_the_wire():
    """Whatever the buffers, the scratch and the empty slots held before."""
    sent = []

    def keep(request, first, buffer, stamp, real=chunks.Request.pack):
        for each in (buffer, *request._memory):
            each.fill_(len(sent) * 85)
        torch.get_device_module(DEVICE).synchronize()
        nbytes, _ = real(request, first, buffer, 0)
        sent.append(buffer[:nbytes].cpu().clone())
        return real(request, first, buffer, stamp)

    for codec in (None, "lossless", "int4"):
        sent.clear()
        for stale in (1, 2):
            cache = usual(tokens=5)
            cache.array[:, :, 5:] = stale
            with mock.patch.object(chunks.Request, "pack", keep):
                cache.call(codec)
        assert RANK == 1 or sent[0].equal(sent[1])


def case_chunks_stay_on_the_gpu_if_the_transport_takes_them():
    options = [{}, {"through_host": RANK == 1}][: 1 + (TRANSPORT == "nixl")]
    for number, own in enumerate(options):
        method = ("pack", "unpack")[RANK]
        with third_chunk(method, spy := mock.Mock()):
            exchange(request="where", **own)
        is_on_gpu = DEVICE == "cuda" and TRANSPORT != "gloo" and number == 0
        assert spy.call_args.args[2].is_cuda == is_on_gpu


def case_a_peer_that_never_calls():
    for caller in range(2):
        if RANK == caller:
            with pytest.raises(TimeoutError, match="request 3 with .* timed out after 0 of 100"):
                usual(1).call(request=3, timeout=0.2)
        swap(None)
        exchange(request=3)


def case_a_peer_that_is_stopped_halfway():
    pid = swap(os.getpid())
    for stopped in range(2):
        cache = usual(tokens=500)
        if RANK == stopped:
            with third_chunk(
                ("pack", "unpack")[RANK], lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
            ):
                with pytest.raises(TimeoutError, match="gave the request up: .* timed out"):
                    cache.call(request=1)
        else:
            with pytest.raises(TimeoutError, match=r"timed out after \d+ of 500"):
                cache.call(request=1, timeout=2)
            before = cache.array.clone()
            os.kill(pid, signal.SIGCONT)
        exchange(request=1)
        assert RANK == stopped or cache.array.equal(before)


def case_after_a_timeout_with_no_id_calls_need_one():
    """A late send cannot be told from the next. It comes last, since the pair stays that way."""
    # Rank 0's send times out, and then its receive.
    for is_sender in (RANK == 0, RANK == 1):
        cache = Cache(values(1), is_sender)
        call = cache.send if is_sender else cache.receive
        if RANK == 0:
            with pytest.raises(TimeoutError):
                call(timeout=0.2)
        exchange(request=0)
        with pytest.raises(ValueError, match="request is None, but must be an id"):
            call()
        cache.check(None if is_sender else 0)


def die(*_):
    # What is on its way by then arrives.
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def last_while_it_sends():
    cache = usual(tokens=200)
    exchange()
    with third_chunk("pack", die), pytest.raises(api.PeerLost, match="after 64 of 200") as lost:
        cache.call("lossless")
    cache.check(lost.value.tokens)
    with pytest.raises(api.PeerLost):
        usual().send(request="later")


def last_while_it_receives():
    cache = Cache(values(0, 500), is_filled=RANK == 1)
    with third_chunk("unpack", die), pytest.raises(api.PeerLost, match=r"after \d+ of 500"):
        cache.send() if RANK else cache.receive()


def nixl_the_caller_s_agent_keeps_its_notifications():
    import nixl

    global PEER
    agent = nixl.nixl_agent(f"own {RANK}")
    with pytest.raises(ValueError, match="must be one that add_remote_agent added"):
        usual().call(agent=agent)
    PEER, heard = meet(agent), []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(exchange, agent=agent)
        for number in range(50):
            agent.send_notif(PEER, b"%d" % number)
            heard += agent.get_new_notifs().get(PEER.decode(), [])
        while not running.done() or len(heard) < 50:
            heard += agent.get_new_notifs().get(PEER.decode(), [])
            time.sleep(0.001)
        running.result()
    assert heard == [b"%d" % number for number in range(50)]
    swap(None)


def nixl_chunks_go_through_the_host_over_tcp_alone():
    import nixl

    global PEER
    os.environ["UCX_TLS"] = "tcp,cuda_copy" if DEVICE == "cuda" else "tcp"
    for is_fast in (False, True):
        agent = nixl.nixl_agent(f"rated {is_fast} {RANK}")
        if is_fast:
            # The microseconds that a megabyte takes at 100 Gb/s.
            agent.estimate_xfer_cost = lambda _: (84, 0, "UNKNOWN")
        PEER = meet(agent)
        with third_chunk(("pack", "unpack")[RANK], spy := mock.Mock()):
            exchange(agent=agent)
        assert spy.call_args.args[2].is_cuda == (is_fast and DEVICE == "cuda")
        own, _ = api._link(PEER, agent, through_host=False)
        assert own.suits_gpus(link.Call(0, is_sender=False), swap(own.probe())) == is_fast
        swap(None)


for line in sys.stdin:
    globals()[line.strip()]()
    print("passed", flush=True)
# Otherwise kvferry's own groups are left to the exit.
if TRANSPORT == "nixl":
    dist.destroy_process_group()
