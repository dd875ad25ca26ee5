"""HPE Cray's Parallel Application Launch Service."""

from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch, Launcher, read_place


class Pals(Launcher):
    name = "pals"
    depth = 20

    def detect(self, env: Mapping[str, str]) -> bool:
        return "PALS_RANKID" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        # PALS has no variable of its own for the size, so without PMI's the user must give it.
        size = "PMI_SIZE" if "PMI_SIZE" in env else "WORLD_SIZE"
        place = read_place(
            self.name, env, "PALS_RANKID", size, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
        )
        return replace(place, job_id=env.get("PALS_APID"))
