"""No launcher: a world of one rank."""

from collections.abc import Mapping

from meshcore._launch.launcher import Launch, Launcher


class NoLauncher(Launcher):
    name = "none"
    depth = 0

    def detect(self, env: Mapping[str, str]) -> bool:
        return True

    def read(self, env: Mapping[str, str]) -> Launch:
        return Launch(launcher=self.name, rank=0, world_size=1, local_rank=0, one_host=True)
