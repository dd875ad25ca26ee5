"""torchrun."""

from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch
from meshcore._launch.plain import PlainVariables


class Torchrun(PlainVariables):
    name = "torchrun"
    depth = 50

    def detect(self, env: Mapping[str, str]) -> bool:
        return "TORCHELASTIC_RUN_ID" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        run_id = env.get("TORCHELASTIC_RUN_ID")
        return replace(
            super().read(env),
            job_id=None if run_id == "none" else run_id,  # "none" is the default of --rdzv-id.
            has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
