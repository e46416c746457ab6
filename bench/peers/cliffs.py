"""Layouts that are hard to move, from call to completion, as shares of one contiguous copy."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from caches import scattered, share

import kvferry

TOKENS = 32_768


@dataclass
class Case:
    """Rows of `gpu` go to rows of `other`. Both have the axes `block token ...`."""

    name: str
    gpu: Any
    other: Any
    axes: str
    count: int
    by_token: bool = False

    def __post_init__(self) -> None:
        self.pools = [kvferry.Pool(each, self.axes) for each in (self.gpu, self.other)]
        self.rows = [each[:, 0] if self.by_token else each for each in (self.gpu, self.other)]
        self.ids = [scattered(self.count, len(each)) for each in self.rows]
        flat = self.gpu.new_empty(self.count * self.gpu[0].numel())
        self.flat = [flat, flat.to(self.other.device, copy=True)]
        if self.other.is_pinned():
            self.flat[1] = self.flat[1].pin_memory()

    def move(self, src: int, **options: Any) -> kvferry.Work:
        call = kvferry.transfer_tokens if self.by_token else kvferry.transfer
        dst = 1 - src
        return call(self.pools[src], self.pools[dst], self.ids[src], self.ids[dst], **options)

    def plain(self, src: int) -> None:
        self.flat[1 - src].copy_(self.flat[src], non_blocking=True)

    def measure(self, src: int, rounds: int = 5, **options: Any) -> tuple[float, str]:
        """The share and the route, once the result has been checked."""
        self.gpu.random_(100)
        work = self.move(src, **options)
        work.wait()
        found, expected = (
            rows[ids[:: self.count // 64]].cpu()
            for rows, ids in zip(self.rows, self.ids, strict=True)
        )
        assert found.equal(expected), self.name
        ours = functools.partial(self.move, src, **options)
        return share(lambda: self.plain(src), ours, rounds), work.route


def on_gpu(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.int16, device="cuda")


def cases() -> Iterator[Case]:
    pinned = torch.zeros(1 << 31, dtype=torch.int16, pin_memory=True)

    def on_host(*shape: int, offset: int = 0) -> Any:
        return pinned[offset:][: torch.Size(shape).numel()].view(shape)

    pages = TOKENS // 16
    for heads, layers in ((1, 80), (2, 80), (8, 32)):
        layer = on_host(2, pages, 16, layers, heads, 128)[:, :, :, 3].permute(1, 2, 0, 3, 4)
        gpu = on_gpu(2, pages, 16, heads, 128).permute(1, 2, 0, 3, 4)
        name = f"One layer of a page-first pool, {heads} x 128"
        yield Case(name, gpu, layer, "block token kv head dim", pages)
    for name, layers, blocks, dim in (
        ("Token and dim swapped", 16, pages, 128),
        ("The same for 8,192 blocks of one layer", 1, 8192, 128),
        ("The same with rows of 132 B", 16, pages, 66),
    ):
        gpu, swapped = on_gpu(layers, blocks, 16, 8, dim), on_gpu(layers, blocks, 8, dim, 16)
        gpu, swapped = gpu.permute(1, 2, 0, 3, 4), swapped.permute(1, 4, 0, 2, 3)
        yield Case(name, gpu, swapped, "block token layer head dim", blocks)
    for record in (656, 132):
        for page in (1, 16):
            sizes = (61, 2 * TOKENS // page, page, record // 2)
            gpu, host = (make(*sizes).permute(1, 2, 0, 3) for make in (on_gpu, on_host))
            name = f"Records of {record} B, in pages of {page}"
            yield Case(name, gpu, host, "block token layer dim", TOKENS // page, page == 1)
    for name, order in (("by layer", (0, 1, 2, 3)), ("by block", (1, 0, 2, 3))):
        gpu = on_gpu(40, pages, 16, 256).permute(1, 2, 0, 3)
        host = on_host(*([40, pages, 16, 256][axis] for axis in order), offset=8)
        host = host.permute(order).permute(1, 2, 0, 3)
        yield Case(f"A host pool 16 B off, {name}", gpu, host, "block token layer dim", pages)
    sizes = (8, TOKENS, 1, 512)
    gpu, host = on_gpu(*sizes), torch.zeros(sizes, dtype=torch.int16)
    gpu, host = gpu.permute(1, 2, 0, 3), host.permute(1, 2, 0, 3)
    yield Case("Tokens in pageable memory", gpu, host, "block token layer dim", TOKENS, True)


def main() -> None:
    print(torch.cuda.get_device_name())
    print(f"{'case':<44}{'MB':>6}{'out':>7}{'back':>7}  routes")
    for case in cases():
        (out, there), (back, here) = case.measure(0), case.measure(1)
        megabytes = case.flat[0].nbytes / 1e6
        print(f"{case.name:<44}{megabytes:>6.0f}{out:>7.2f}{back:>7.2f}  {there}, {here}")


if __name__ == "__main__":
    main()
