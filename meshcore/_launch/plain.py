"""`RANK` and `WORLD_SIZE`, set by hand, by a launcher that imitates torchrun, or not at all."""

from collections.abc import Mapping

from meshcore._launch.launcher import Launch, Launcher, read_ranks


class PlainVariables(Launcher):
    name = "env"
    depth = 40

    def detect(self, env: Mapping[str, str]) -> bool:
        return "RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        return read_ranks(self.name, env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class NoLauncher(Launcher):
    name = "none"
    depth = 0

    def detect(self, env: Mapping[str, str]) -> bool:
        return True

    def read(self, env: Mapping[str, str]) -> Launch:
        return Launch(launcher=self.name, rank=0, world_size=1, local_rank=0, one_host=True)


def no_rank_warning(env: Mapping[str, str]) -> str | None:
    """A warning for processes that would each run as a single rank, as under `mp.spawn`."""
    if "MASTER_PORT" not in env or "WORLD_SIZE" in env:
        return None
    return (
        "MASTER_PORT is set, but RANK and WORLD_SIZE are not, so this process runs as a single "
        "rank. Set those two, or call meshcore.init(rank=, world_size=) first. To run alone, set "
        "MESHCORE_LAUNCHER=none."
    )
