"""Options against the real `ProcessGroupNCCL.Options`, which CUDA builds have even with no GPU."""

import dataclasses
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore._torch.compat import RELEASE
from meshcore_nccl import NcclBackend, NcclOptions, _engines, _native_options, _options
from meshcore_xccl import XcclBackend, XcclOptions

pytestmark = pytest.mark.bridge
with_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (NcclOptions, {"max_ctas": "4"}, "max_ctas must be a whole number"),
        (NcclOptions, {"min_ctas": -1}, "min_ctas must be a whole number"),
        (NcclOptions, {"min_ctas": 8, "max_ctas": 4}, "must not exceed"),
        (NcclOptions, {"split": None}, "split must be True or False"),
        (NcclOptions, {"split": True, "lazy": True}, "either lazy or split"),
        (NcclOptions, {"net_name": 1}, "net_name must be a string"),
        (XcclOptions, {"high_priority_stream": "yes"}, "True or False"),
    ],
)
def test_bad_options(kind, keywords, message):
    with pytest.raises(meshcore.MeshError, match=message):
        kind(**keywords)


@with_nccl
@pytest.mark.parametrize(("name", "kind"), _options.CONFIG_TYPES.items())
def test_each_setting_is_passed_on_or_raises(name, kind):
    value = {bool: False, int: 2, str: "Socket"}[kind]
    options = NcclOptions(high_priority_stream=True, **{name: value})
    if not hasattr(dist.ProcessGroupNCCL.Options().config, name):
        with pytest.raises(meshcore.UnsupportedError, match=f"no NCCL setting '{name}'"):
            _native_options.to_native(options)
        return
    native = _native_options.to_native(options)
    assert (getattr(native.config, name), native.is_high_priority_stream) == (value, True)
    assert _native_options.from_native(native) == options


@with_nccl
def test_torchs_options_as_an_override():
    timed, untimed = dist.ProcessGroupNCCL.Options(), dist.ProcessGroupNCCL.Options()
    timed._timeout = timedelta(seconds=7)
    mesh = meshcore.init_device_mesh(
        "cuda",
        (2, 2),
        timeout=9,
        backend_override={0: ("nccl", timed), 1: untimed},
        world=meshcore.World.simulated(4),
    )
    assert [mesh.comm(dim).timeout.seconds for dim in (0, 1)] == [7, 9]
    untimed.split_color = 3
    with pytest.raises(meshcore.UnsupportedError, match="split_color"):
        _native_options.from_native(untimed)


SPEC = meshcore.GroupSpec(
    ranks=(5, 3),
    rank=1,
    device=torch.device("cuda:1"),
    options=NcclOptions(max_ctas=4),
    timeout=timedelta(seconds=7),
    store=dist.HashStore(),
    name="name",
    description="mesh_dp",
    one_host=True,
)


@with_nccl
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it would wait for its peer")
def test_the_real_constructor_takes_our_arguments():
    constructor = dist.ProcessGroupNCCL.__init__.__doc__
    if "device_id" in constructor:  # This engine connects at once, and aborts with no driver.
        assert re.search(r"store: .*, rank: .*, size: .*, options: .*, device_id: ", constructor)
        assert re.search(r"store: .*, ranks: .*, opts: ", dist.ProcessGroupNCCL.split.__doc__)
    else:
        with pytest.raises(ValueError, match="no GPUs found"):  # Wrong arguments: a TypeError.
            NcclBackend().connect(SPEC)
    for method in ("eager_connect_single_device", "perform_nocolor_split", "set_timeout", "abort"):
        assert hasattr(dist.ProcessGroupNCCL, method)


@with_nccl
@pytest.mark.parametrize("variable", ["", "0", "1"])
@pytest.mark.parametrize("lazy", [False, True])
def test_the_engine_is_the_one_that_torch_would_take(monkeypatch, variable, lazy):
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", variable)
    first_new = {"1": (2, 14), "": (2, 15), "0": (2, 16)}[variable]
    new = first_new <= RELEASE
    engine, given = _engines.engine(lazy=lazy), []
    new_name = "ProcessGroupNCCLLazy" if lazy else "ProcessGroupNCCL2"
    assert engine.__name__ == (new_name if new else "ProcessGroupNCCL")

    stand_in = type(
        engine.__name__, (), {"__init__": lambda _, *arguments: given.extend(arguments)}
    )
    monkeypatch.setattr("meshcore_nccl._connect.engine", lambda **_: stand_in)
    NcclBackend().connect(dataclasses.replace(SPEC, options=NcclOptions(lazy=lazy)))
    assert len(given) == (5 if "device_id" in engine.__init__.__doc__ else 4)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for local_rank, binds in (("1", False), ("2", new)):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        assert NcclBackend().binds_default_group(SPEC) == binds


def test_xccl_against_a_stand_in(monkeypatch):
    """No XPU build is at hand. The stand-in has the signature in torch's own type stubs."""

    class StandIn:
        @dataclasses.dataclass(slots=True)
        class Options:
            is_high_priority_stream: bool = False
            _timeout: timedelta = timedelta(minutes=30)
            global_ranks_in_group: list | None = None
            group_name: str = ""

        def __init__(self, store, rank, size, options):
            self.given = rank, size, options

    backend = XcclBackend()
    if not hasattr(dist, "ProcessGroupXCCL"):
        assert "built without XCCL" in backend.unavailable_reason()
    monkeypatch.setattr(dist, "ProcessGroupXCCL", StandIn, raising=False)
    options = backend.options_from_native(StandIn.Options(True, timedelta(seconds=3)))
    assert options == XcclOptions(high_priority_stream=True, timeout=timedelta(seconds=3))
    native = backend.connect(dataclasses.replace(SPEC, options=options))
    assert native.given == (1, 2, StandIn.Options(True, SPEC.timeout, [5, 3], "name"))
