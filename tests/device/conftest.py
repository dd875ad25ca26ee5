"""These run separately, since the test device becomes the accelerator of a process using it."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = "[meshcore.plugins]\nacmeccl = acme_streams\nacmec10d = acme_c10d\n"

# The two plugins are found by entry point, as if they were installed.
_site = tempfile.TemporaryDirectory()
_info = Path(_site.name, "acme-1.dist-info")
_info.mkdir()
(_info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
(_info / "entry_points.txt").write_text(PLUGINS)
_folders = ("tests/support/acme", "examples/stream_backend", "examples/socket_backend")
_paths = [_site.name, *(str(ROOT / folder) for folder in _folders)]
sys.path += _paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_paths, os.getenv("PYTHONPATH")]))


@pytest.fixture(scope="session")
def preloaded():
    return ["torch._dynamo", "meshcore.testing", "support.ranks", "acme_c10d"]
