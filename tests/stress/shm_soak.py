"""Seeded operations of every kind and size on shm, each value checked. `make soak` runs it."""

import argparse
import random
import time

import torch

import meshcore
from support.ranks import run

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)
LONGEST = 300_000
#: Each size of group, with its share of the operations.
GROUPS = ((2, 0.8), (3, 0.15), (5, 0.05))


def soak(rank, size, operations, seed):
    comm = meshcore.init_device_mesh("cpu", (size,), backend="shm").comm()
    draw, members = random.Random(seed), range(size)
    noise = torch.randint(32, (2 * LONGEST,), generator=torch.Generator().manual_seed(seed))
    pools = {dtype: noise.to(dtype) for dtype in DTYPES}  # Sums stay exact, even in bfloat16.

    def part(sender, receiver=0, length=None):
        """Differs from step to step, so that stale memory shows."""
        start = (step * 7919 + sender * 131 + receiver * 17) % LONGEST
        return pool[start : start + (count if length is None else length)]

    def total(receiver=0):
        return sum((part(member, receiver) for member in members[1:]), part(0, receiver))

    for step in range(operations):
        kind, root, pool = draw.randrange(10), draw.randrange(size), pools[draw.choice(DTYPES)]
        count = draw.randint(1, LONGEST if draw.random() < 0.004 else 300)
        is_async = draw.random() < 0.02
        if kind == 0:
            name, expected, arguments = "all_reduce", total(), [part(rank).clone()]
        elif kind == 1:
            expected = total() if rank == root else part(rank)
            name, arguments = "reduce", [part(rank).clone(), root]
        elif kind == 2:
            name, expected, arguments = "broadcast", part(root), [part(rank).clone(), root]
        elif kind == 3:
            comm.barrier()
            continue
        else:
            if kind == 4:
                name, arguments = "all_gather", [part(rank)]
                expected = torch.cat([*map(part, members)])
            elif kind == 5:
                name, arguments = "gather", [part(rank), root]
                expected = torch.cat([*map(part, members)])
            elif kind == 6:
                name, expected = "reduce_scatter", total(rank)
                arguments = [torch.cat([part(rank, member) for member in members])]
            elif kind == 7:
                name, expected = "scatter", part(root, rank)
                arguments = [torch.cat([part(rank, member) for member in members]), root]
            elif kind == 8:
                lengths = [[draw.randint(0, count) for _ in members] for _ in members]
                incoming = [row[rank] for row in lengths]
                name = "all_to_all"
                expected = torch.cat([part(m, rank, incoming[m]) for m in members])
                outgoing = torch.cat([part(rank, m, lengths[rank][m]) for m in members])
                arguments = [outgoing, incoming, lengths[rank]]
            else:
                shift = root or 1
                name, expected = "sendrecv", part((rank - shift) % size)
                arguments = [part(rank), (rank + shift) % size, (rank - shift) % size]
            arguments.insert(0, torch.full_like(expected, -1))
        work = getattr(comm, name)(*arguments, async_op=is_async)
        if is_async:
            work.wait()
        if name != "gather" or rank == root:
            assert torch.equal(arguments[0], expected), f"{name} of {count} in step {step}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for size, share in GROUPS:
        count, began = round(share * options.operations), time.monotonic()
        run(size, lambda rank, n=size, c=count: soak(rank, n, c, options.seed), deadline=1200)
        print(f"{count} operations on {size} ranks were right, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
