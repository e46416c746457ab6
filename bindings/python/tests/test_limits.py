"""Input that stands for far more than it holds is refused before it is listed."""

import pytest
from scripts import run_script


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("kvferry.Pool([[[row] * 1024] * 1024] * 1024, 'block layer head | dim')", "RangeError"),
        ("kvferry.Pool([[[row] * 512] * 512] * 512, 'block layer head | dim')", "MemoryError"),
        ("kvferry.Pool.from_raw([[8] * 16384] * 16384, 'block layer | dim', [8])", "MemoryError"),
        ("kvferry.transfer_tokens(src, dst, many(-1), many(-1))", "MemoryError"),
        ("kvferry.transfer(vast, dst, range(2**28), range(2**28))", "MemoryError"),
        ("kvferry.transfer(src, dst, range(2**29, 0, -2), [0])", "MemoryError"),
        ("kvferry.copy_raw(many(8, 2**25), many(8, 2**25), 0)", "MemoryError"),
    ],
)
def test_the_process_survives_under_a_cap_on_its_memory(call, error):
    run_script(
        f"""
        import resource, numpy as np, pytest, kvferry
        from kvferry import RangeError

        def many(value, count=2**28):
            return np.broadcast_to(np.int64(value), count)

        row = np.zeros(8, np.int64)
        src, dst, vast = (kvferry.Pool(x, "block") for x in (row, row.copy(), many(0)))
        kvferry.copy_raw([], [], 0)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 1_500_000_000,) * 2)
        with pytest.raises({error}):
            {call}
        """
    )
