"""`RANK` and `WORLD_SIZE`, set by hand or by a launcher that imitates torchrun."""

from collections.abc import Mapping

from meshcore._launch.launcher import Launch, Launcher, read_place


class PlainVariables(Launcher):
    name = "env"
    depth = 40

    def detect(self, env: Mapping[str, str]) -> bool:
        return "RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        return read_place(self.name, env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
