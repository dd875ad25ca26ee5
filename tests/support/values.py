"""Checks that run on several backends, under several launchers."""

import itertools
import math

import torch

_SPECIAL = (math.nan, -math.nan, math.inf, -math.inf, 0.0, -2.5, -1.0, 1.5)


def check_min_and_max(comm):
    """Every combination of special values over the ranks, against torch's own reduction."""
    table = torch.tensor(list(itertools.product(_SPECIAL, repeat=comm.size))).T.repeat(1, comm.size)
    dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e5m2)
    for dtype, op in itertools.product(dtypes, ("min", "max")):
        expected = getattr(table, f"a{op}")(0)
        everywhere, on_last = (table[comm.rank].to(dtype, copy=True) for _ in range(2))
        part = torch.empty(len(expected) // comm.size, dtype=dtype)
        comm.reduce_scatter(part, everywhere, op)
        comm.all_reduce(everywhere, op)
        comm.reduce(on_last, comm.size - 1, op, async_op=True).wait()
        results = [everywhere, part.repeat(comm.size)] + [on_last] * (comm.rank == comm.size - 1)
        for found in results:
            torch.testing.assert_close(found.float(), expected, equal_nan=True, rtol=0, atol=0)
