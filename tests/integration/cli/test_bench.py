"""`meshcore bench`."""

import json
from xml.etree import ElementTree

import pytest

import meshcore
from meshcore.cli import bench, main
from support.ranks import outcomes

pytestmark = pytest.mark.shm


@pytest.mark.slow
def test_bench_starts_its_own_ranks(capsys, tmp_path):
    line = f"bench --op all --size 3K --rounds 1 -n 3 --json --plot {tmp_path}/bench.svg"
    assert main(line.split()) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    cases = [(row["operation"], row["backend"], row["wrong"]) for row in rows]
    backends = ("shm", "two_level", "gloo")
    assert cases == [(op, backend, 0) for op in bench.OPERATIONS for backend in backends]
    first = rows[0]
    assert first["algorithm_bandwidth"] == pytest.approx(3072 / first["microseconds"] / 1e3)
    assert first["bus_bandwidth"] == pytest.approx(first["algorithm_bandwidth"] * 4 / 3)
    labels = ElementTree.parse(tmp_path / "bench.svg").getroot().itertext()
    assert {"shm", "gloo", "all_reduce: latency"} <= set(labels)


def test_bench_under_a_launcher_reports_once_and_fails_on_wrong_results():
    def job(rank):
        def skipping_broadcast(self, t, src, **how):
            self.barrier()

        meshcore.Communicator.broadcast = skipping_broadcast
        return main(["bench", "--backend", "SHM", "--op", "broadcast", "--size", "1 KiB"])

    first, second = outcomes(2, job)
    assert (first.value, second.value, second.log) == (1, 1, "")
    assert first.log.splitlines()[1].split()[::7] == ["broadcast", "256"]
