"""What importing costs, and what works with parts missing or broken."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch

import meshcore
from meshcore._torch import compat, required_names
from support.programs import ROOT, python, python_on_two_ranks


def test_every_exported_name_exists_and_is_documented():
    assert len(set(meshcore.__all__)) == len(meshcore.__all__)
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in meshcore.__all__:
        assert getattr(meshcore, name) is not None
        assert re.search(rf"\b{name}\b", manual), name
    public = {
        n for n in dir(meshcore) if n[0] != "_" and not inspect.ismodule(getattr(meshcore, n))
    }
    assert public == set(meshcore.__all__)


def test_errors_have_the_promised_bases():
    errors = [getattr(meshcore, name) for name in meshcore.__all__ if name.endswith("Error")]
    assert all(issubclass(error, meshcore.MeshcoreError) for error in errors)
    assert issubclass(meshcore.MeshError, ValueError)
    assert issubclass(meshcore.CommTimeoutError, meshcore.CommError)
    assert issubclass(meshcore.CommTimeoutError, TimeoutError)


def test_import_loads_neither_torch_nor_a_plugin():
    python("""
import sys, meshcore
meshcore.Layout((2, 2)).groups(0)
assert not [name for name in sys.modules if name.startswith(("torch", "meshcore_", "pluggy"))]
meshcore.detect_launch({})
import meshcore_gloo, meshcore_nccl, meshcore_two_level, meshcore_xccl
meshcore_nccl.NcclOptions(max_ctas=4), meshcore_xccl.XcclOptions(), meshcore_gloo.GlooOptions()
assert "torch" not in sys.modules and "mpi4py" not in sys.modules
""")


def test_import_changes_nothing_in_the_process():
    python("""
import atexit, builtins, os, signal, sys, threading
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    names = [dict(vars(module)) for module in (sys, os, builtins, threading)]
    hooks = atexit._ncallbacks(), list(sys.meta_path), threading.enumerate()
    return handlers, names, hooks, dict(os.environ), os.listdir("/proc/self/fd")
before = state()
import meshcore
assert state() == before
""")


def test_a_gloo_mesh_imports_only_the_core():
    source = """
import sys, torch, meshcore
meshcore.init_device_mesh("cpu", (2,)).comm().all_reduce(torch.ones(1))
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("meshcore")))
"""
    files = python_on_two_ranks(source)[0].split()
    optional = re.compile("/meshcore/(cli|testing|elastic|_watchdog|_transports)/")
    assert not list(filter(optional.search, files))
    assert sum(len(Path(file).read_text().splitlines()) for file in files) <= 13_000


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_gloo_mesh_needs_no_name_that_only_linux_has(platform):
    """This runs on Linux, with the names taken away once torch has been imported."""
    python_on_two_ranks(f"""
import builtins, os, select, selectors, signal, socket, sys, psutil, torch, torch._dynamo
import torch.distributed.tensor, importlib_metadata, pluggy
missing = {{
    socket: "MSG_NOSIGNAL SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT",
    os: "sched_getaffinity memfd_create pidfd_open posix_fallocate",
    select: "epoll",
    selectors: "EpollSelector",
}}
if {platform!r} == "win32":
    missing[socket] += " AF_UNIX"
    missing[os] += " fork register_at_fork geteuid getuid killpg uname"
    missing[select] += " poll"
    missing[selectors] += " PollSelector"
    missing[signal] = "SIGKILL SIGHUP SIGALRM"
    sys.modules.update(resource=None, fcntl=None, pwd=None)
else:
    missing[__import__("resource")] = "prlimit"
for module, names in missing.items():
    for name in names.split():
        vars(module).pop(name, None)
def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/sys/", "/sys/")):
        raise FileNotFoundError(arguments[0])
sys.addaudithook(hide_proc)
sys.platform = {platform!r}
import meshcore
mesh = meshcore.init_device_mesh("cpu", (2,))
mesh.comm().all_reduce(t := torch.ones(1))
assert (t.item(), mesh.comm().backend) == (2, "gloo")
meshcore.shutdown()
""")


@pytest.mark.bridge
def test_a_torch_without_distributed():
    # No such build is published. torch decides by these attributes, as it is imported.
    python("""
import builtins, sys
real = builtins.hasattr
hidden = ("_c10d_init", "_rpc_init", "_dist_autograd_init")
builtins.hasattr = lambda thing, name: name not in hidden and real(thing, name)
import torch, meshcore, pytest
assert not torch.distributed.is_available()
assert "built without" in {b.name: b.reason for b in meshcore.list_backends()}["gloo"]
mesh = meshcore.init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
out = torch.zeros(1, 2)
mesh.comm("dp").all_gather(out, torch.ones(2))
mesh.flatten().comm().all_reduce(out, "avg")
assert out.tolist() == [[1, 1]] and mesh.comm().backend == "local"
with pytest.raises(meshcore.UnsupportedError, match="built without torch.distributed"):
    mesh.to_torch()
""")


def _install(folder, distribution, entry, source):
    module = distribution.replace("-", "_")
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[meshcore.plugins]\n{entry} = {module}\n")


def _plugin(name, extra=""):
    return f"""
        import meshcore
        class Mine(meshcore.Backend):
            name, device_types = {name!r}, ("cpu",)
            {extra}
            def connect(self, spec): raise NotImplementedError
        @meshcore.hookimpl
        def meshcore_backends(): return [Mine()]
    """


@pytest.mark.slow
def test_bad_plugins_are_listed_and_harm_no_other(tmp_path):
    _install(tmp_path, "acme-broken", "broken", "raise OSError('libacme.so is missing')")
    _install(tmp_path, "acme-exits", "exits", "raise SystemExit(3)")
    _install(tmp_path, "acme-empty", "empty", "")
    _install(tmp_path, "acme-typo", "typo", _plugin("typo").replace("_backends", "_backend"))
    _install(tmp_path, "acme-thief", "thief", _plugin("gloo"))
    _install(tmp_path, "acme-future", "future", _plugin("future", "contract_version = 99"))
    _install(tmp_path, "acme-shy", "shy", _plugin("shy", "def unavailable_reason(s): 1 / 0"))
    output = python(
        """
import meshcore, sys
listed = meshcore.list_backends()
assert [b.name for b in listed] == sorted(b.name for b in listed)
assert "mpi4py.MPI" not in sys.modules
for b in listed: print(b.name, b.distribution, b.available, b.reason)
assert meshcore.init_device_mesh("cpu", (1,)).comm().backend == "gloo"
try: meshcore.get_backend(" Broken ")
except meshcore.BackendUnavailableError as error: print("raised:", error)
""",
        env={"PYTHONPATH": tmp_path},
    )
    for line in (
        r"broken acme-broken False .*OSError: libacme.so is missing",
        r"exits acme-exits False .*SystemExit",
        r"empty acme-empty False .*no function marked",
        r"typo acme-typo False .*meshcore_backend",
        r"gloo torch-meshcore-gloo True None",
        r"gloo acme-thief False acme-thief claims .* torch-meshcore-gloo already has",
        r"future acme-future False .*contract version 99",
        r"shy acme-shy False .*ZeroDivisionError",
        r"mpi torch-meshcore-mpi False no MPI launcher",
        r"raised: .*libacme.so is missing",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), output


def test_with_no_plugin():
    python("""
import importlib_metadata
importlib_metadata.entry_points = lambda: []
import meshcore, pytest, torch
assert [b.name for b in meshcore.list_backends()] == ["fake", "local"]
with pytest.raises(meshcore.BackendUnavailableError, match="not installed.*torch-meshcore-nccl"):
    meshcore.init_device_mesh("cpu", (1,), backend="nccl")
mesh = meshcore.init_device_mesh("cpu", (-1,))
t = torch.ones(2)
torch.distributed.all_reduce(t, group=torch.distributed.new_group([0]))
assert t.tolist() == [1, 1] and mesh.comm().backend == "local"
""")


@pytest.mark.bridge
@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL is usable here")
def test_nccl_says_what_is_missing_and_what_is_usable():
    missing = "no cuda device" if torch.distributed.is_nccl_available() else "built without NCCL"
    for device_type, backend in (("cpu", "nccl"), ("cuda", None)):
        with pytest.raises(meshcore.BackendUnavailableError, match=missing) as caught:
            meshcore.init_device_mesh(device_type, (1,), backend=backend)
        assert re.search("Usable here: .*'gloo'", str(caught.value))


def test_register_plugin_refuses_what_is_no_plugin():
    with pytest.raises(meshcore.MeshError, match="textwrap is not a valid plugin"):
        meshcore.register_plugin(textwrap)


@pytest.mark.bridge
@pytest.mark.skipif(compat.RELEASE < (2, 13), reason="later releases have the names of 2.13")
def test_an_untested_release_is_checked_at_the_first_mesh(monkeypatch):
    def first_mesh():
        required_names.check_release.cache_clear()
        return meshcore.init_device_mesh("cpu", (1,))

    monkeypatch.setattr(compat, "RELEASE", (2, 99))
    constructor = torch.distributed.DeviceMesh.__init__

    def with_more_state(self, *arguments, **keywords):
        constructor(self, *arguments, **keywords)
        self._novel = 1

    with monkeypatch.context() as patch:
        patch.delattr("torch.distributed._mesh_layout._MeshLayout")
        with pytest.raises(meshcore.UnsupportedError, match=r"_MeshLayout.*tested up to"):
            first_mesh()
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed.DeviceMesh, "__init__", with_more_state)
        with pytest.raises(meshcore.UnsupportedError, match=r"_novel.*tested up to"):
            first_mesh()
    assert first_mesh().size() == 1


def test_nothing_requires_or_suggests_the_radio_library():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("meshcore/**/*.py")]
    files += [ROOT / "pyproject.toml", *ROOT.glob("[pe]*/*/pyproject.toml")]
    for path in files:
        text = path.read_text()
        assert not re.search(r"install [\"']?meshcore\b|dependencies = .*\"meshcore", text), path
