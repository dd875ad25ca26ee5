"""Lets `pip install ".[gloo]"` find the plugins that lie beside the core.

This is a build hook because a metadata hook would bake paths into the sdist. The sdist omits
`plugins/`, so wheels that are built through it carry no path.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PREFIX = "torch-meshcore-"


class SiblingPlugins(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for extra, requirements in self.metadata.core.optional_dependencies_complex.items():
            for requirement in requirements.values():
                plugin = requirement.name.removeprefix(_PREFIX).replace("-", "_")
                folder = Path(self.root, "plugins", plugin)
                if requirement.name.startswith(_PREFIX) and folder.is_dir():
                    build_data["dependencies"].append(
                        f"{requirement.name} @ {folder.as_uri()} ; extra == '{extra}'"
                    )
