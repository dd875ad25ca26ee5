"""The test device's c10d backend, which stands where NCCL's or XCCL's would."""

import ctypes
from dataclasses import dataclass

import torch
import torch_acme
from acme_streams import DTYPES, OPS, AcmeBackend

import meshcore


@dataclass(frozen=True, kw_only=True)
class C10dOptions(meshcore.Options):
    split: bool = False


class C10dBackend(meshcore.NativeBackend):
    name = "acmec10d"
    device_types = named_only_device_types = ("acme",)
    dtypes = AcmeBackend.dtypes
    options_class = C10dOptions
    stream_ordered = True

    def connect(self, spec):
        if spec.split_from:
            spec.split_from.perform_nocolor_split(spec.device)
        if spec.rank == 0:
            torch_acme.library.acmeGetUniqueId(unique_id := ctypes.create_string_buffer(64))
            spec.store.set("id", unique_id.value)
        return torch_acme.extension.ProcessGroupAcme(spec.store.get("id"), spec.rank, spec.size)

    def splits(self, options):
        return options.split

    def supports(self, operation, dtype, op):
        reduces = operation != "reduce" and dtype in DTYPES
        return op is None or (reduces and (op in OPS or (op, dtype) == ("avg", torch.float32)))


@meshcore.hookimpl
def meshcore_backends():
    return [C10dBackend()]
