"""two_level compared with flat Gloo and Open MPI, on 2 hosts made of network namespaces.

It needs root. For each operation and size it prints the times, and the bytes on the link as a
multiple of the least possible.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import network

import meshcore
from meshcore._util.formatting import format_bytes
from meshcore.cli.bench.cases import Case
from meshcore.cli.bench.timing import measure
from meshcore_mpi import MpiBackend

#: The least that must cross the link, in both directions together, as a multiple of the size.
LEAST = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
SIZES = [2**power for power in (10, 13, 16, 18, 20, 22, 24, 26)]

_AGENT = """#!/bin/sh
# Open MPI calls this in place of ssh.
case $1 in {cases} esac
shift
exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"
"""


def through_mpi(case: Case) -> Callable[[], object] | None:
    from mpi4py import MPI

    world, t, out = MPI.COMM_WORLD, case.t.numpy(), case.out.numpy()
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, t),
        "all_gather": partial(world.Allgather, t, out),
        "reduce_scatter": partial(world.Reduce_scatter_block, t, out),
    }
    return calls.get(case.operation)


def traffic(call: Callable[[], object], count: int, control: meshcore.Communicator) -> int:
    """The bytes of `count` calls, and of the barriers that keep other calls out of the count."""
    control.barrier()
    before = network.bytes_on_link()
    control.barrier()
    for _ in range(count):
        call()
    control.barrier()
    after = network.bytes_on_link()
    control.barrier()
    return after - before


def compare(options: argparse.Namespace) -> None:
    gloo = meshcore.init_device_mesh("cpu", (-1,), backend="gloo").comm()
    ours = meshcore.init_device_mesh("cpu", (-1,), backend="two_level")
    for operation in options.op:
        for nbytes in options.size:
            case = Case.make(operation, nbytes, gloo.rank, gloo.size, ours.device)
            calls = {"two_level": case.through(ours.comm()), "Gloo": case.through(gloo)}
            if mpi := through_mpi(case):
                calls["Open MPI"] = mpi
            rows = measure(case, calls, gloo, options.rounds)
            assert not any(row.wrong for row in rows)
            cells = []
            for row, call in zip(rows, calls.values(), strict=True):
                ratio = row.microseconds / rows[0].microseconds
                cells.append(f"{row.backend} {row.microseconds / 1e3:,.2f} ms ({ratio:.2f}x)")
                if operation in LEAST:
                    count = min(max(2**24 // nbytes, 1), 20)
                    moved = traffic(call, count, gloo) - traffic(call, 0, gloo)
                    cells[-1] += f", bytes {moved / (count * LEAST[operation] * nbytes):.2f}"
            if gloo.rank == 0:
                print(f"{operation} {format_bytes(nbytes):>7}: {'; '.join(cells)}", flush=True)


def launch(per_host: int, delay: float) -> None:
    print(f"2 hosts of {per_host} ranks, {delay:g} ms of delay each way", flush=True)
    with network.two_hosts(delay / 1e3) as hosts, tempfile.TemporaryDirectory() as folder:
        agent = Path(folder, "agent")
        cases = " ".join(f"{address}) host={name};;" for address, name in hosts.items())
        agent.write_text(_AGENT.format(cases=cases))
        agent.chmod(0o700)
        master = network.ADDRESSES[0]
        command = [
            *MpiBackend().launcher_command(2 * per_host),
            *("--host", ",".join(f"{address}:{per_host}" for address in hosts)),
            *("--bind-to", "none", "--mca", "plm_rsh_agent", str(agent)),
            *("--mca", "mpi_yield_when_idle", "1"),  # There may be more ranks than cores.
            *("-x", "OMP_NUM_THREADS=1", "-x", f"MASTER_ADDR={master}"),
            *(sys.executable, *sys.argv),
        ]
        subprocess.run([agent, master, shlex.join(command)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-host", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--delay", type=float, nargs="+", default=[0, 1], help="milliseconds")
    parser.add_argument("--op", nargs="+", default=list(LEAST))
    parser.add_argument("--size", type=int, nargs="+", default=SIZES, help="bytes")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if meshcore.detect_launch().world_size > 1:
        compare(options)
        return
    for per_host in options.per_host:
        for delay in options.delay:
            launch(per_host, delay)


if __name__ == "__main__":
    main()
