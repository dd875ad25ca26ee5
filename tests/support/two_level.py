"""What the tests of the two-level backend share."""

import torch

from meshcore.testing._checks import CHECKS, run_on_rank
from support.ranks import outcomes

#: Lengths of a member's part: one lane, several lanes, and several chunks with a rest.
LENGTHS = (1, 1001, 100_003, 2_200_001)


def assert_conforms(size, names, folder, device_of=lambda rank: "cpu", **how):
    """Run checks of the kit on ranks that may differ in their hosts and devices."""

    def main(rank):
        run_on_rank("two_level", device_of(rank), (), names, folder)

    killed = [size - 1] if any(check.kills for check in CHECKS if check.name in names) else []
    found = outcomes(size, main, unawaited=killed, deadline=280, **how)
    assert [outcome.error for outcome in found] == [None] * size


def values_of(member, length):
    """Whole numbers, whose sums are exact in any order."""
    return (torch.arange(length) % 251 + 7 * member).float()


def check_collectives(comm, device, lengths=LENGTHS):
    """Compare each collective with what one process computes."""
    rank, size = comm.rank, comm.size
    for length in lengths:
        parts = [values_of(member, length) for member in range(size)]
        total = sum(parts)

        def own(parts=parts):
            return parts[rank].to(device, copy=True)

        for op, expected in (("sum", total), ("avg", total / size), ("max", parts[-1])):
            comm.all_reduce(t := own(), op)
            assert torch.equal(t.cpu(), expected), (op, length)
        for root in (0, size - 1):
            comm.broadcast(t := own(), root)
            assert torch.equal(t.cpu(), parts[root])
            comm.reduce(t := own(), root)
            assert torch.equal(t.cpu(), total if rank == root else parts[rank])
        whole = torch.empty(size * length, device=device)
        comm.all_gather(whole, own())
        assert torch.equal(whole.cpu(), torch.cat(parts))
        whole += rank
        comm.reduce_scatter(t := own(), whole)
        assert torch.equal(t.cpu(), size * parts[rank] + sum(range(size)))
        assert torch.equal(whole.cpu(), torch.cat(parts) + rank)
        comm.all_to_all(out := torch.empty_like(whole), whole)
        assert torch.equal(out.cpu(), torch.cat([parts[rank] + member for member in range(size)]))
        comm.sendrecv(t, own(), (rank + 1) % size, (rank - 1) % size)
        assert torch.equal(t.cpu(), parts[rank - 1])


def parts_of(comm):
    """The backend and the ranks of each part of a two-level group, on this member."""
    parts = comm._group.connection._parts
    return {
        part.group.name.rpartition("_")[2]: (part.group.backend.name, part.group.ranks)
        for part in parts
    }
