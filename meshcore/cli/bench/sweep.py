"""Runs each operation at each size, on a launcher's ranks or on ranks that it starts."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import meshcore
from meshcore._plugins import catalog
from meshcore._util.processes import ForkedRanks, LaunchedRanks, plain_environments
from meshcore.cli.bench.cases import Case
from meshcore.cli.bench.timing import Row, measure


@dataclass(frozen=True)
class Sweep:
    #: If empty, every backend that can serve the ranks.
    backends: Sequence[str]
    operations: Sequence[str]
    sizes: Sequence[int]
    device: str
    rounds: int

    def on_this_rank(self) -> Iterator[list[Row]]:
        """Collective over the launcher's ranks. Yields the backends' rows for each case."""
        world = meshcore.init(device=self.device)
        comms = dict(self._connect(world))
        control = next(iter(comms.values()))
        for operation in self.operations:
            for nbytes in [0] if operation == "barrier" else self.sizes:
                case = Case.make(operation, nbytes, world.rank, world.size, world.device)
                calls = {name: case.through(comm) for name, comm in comms.items()}
                yield measure(case, calls, control, self.rounds)
        meshcore.shutdown()

    def _connect(self, world: meshcore.World) -> Iterator[tuple[str, meshcore.Communicator]]:
        kind = world.device.type
        for name in self.backends or [b.name for b in catalog.automatic_backends(kind)]:
            try:
                yield name, meshcore.init_device_mesh(kind, (-1,), backend=name).comm()
            except meshcore.BackendUnavailableError:
                if self.backends:
                    raise

    def on_new_ranks(self, size: int) -> Iterator[list[Row]]:
        """Start `size` ranks on this host. If a backend needs its own launcher, use that."""
        commands = [
            catalog.startable_backend(name).launcher_command(size) for name in self.backends
        ]
        command = next(filter(None, commands), None)
        with tempfile.TemporaryDirectory(prefix="meshcore-bench-") as name:
            folder = Path(name)
            main = partial(self._record, folder)
            (folder / "rows").touch()
            ranks = (
                LaunchedRanks(main, command, folder)
                if command
                else ForkedRanks(main, plain_environments(size), folder, [__name__])
            )
            try:
                yield from _follow(ranks, folder)
            finally:
                ranks.end()

    def _record(self, folder: Path) -> None:
        try:
            for rows in self.on_this_rank():
                if meshcore.init().rank == 0:
                    with (folder / "rows").open("a") as file:
                        print(json.dumps(list(map(dataclasses.asdict, rows))), file=file)
        except meshcore.MeshcoreError as error:
            (folder / "error").write_text(str(error))
            raise


def _follow(ranks: ForkedRanks | LaunchedRanks, folder: Path) -> Iterator[list[Row]]:
    shown = 0
    while True:
        codes = ranks.exit_codes()
        *lines, _ = (folder / "rows").read_text().split("\n")
        for line in lines[shown:]:
            yield [Row(**row) for row in json.loads(line)]
        shown = len(lines)
        if any(codes):
            error = folder / "error"
            logs = "".join(log.read_text(errors="replace")[-400:] for log in ranks.logs)
            raise meshcore.CommError(
                error.read_text() if error.exists() else f"ranks ended with {codes}: {logs}"
            )
        if None not in codes:
            return
        time.sleep(0.2)
