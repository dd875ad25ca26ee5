"""A whole backend for an accelerator, over a library like NCCL, with no C++ and no c10d.

`torch_acme` represents the vendor's torch extension, which registers the device type "acme".
"""

import ctypes
import os
from ctypes import c_int64, c_size_t, c_void_p
from dataclasses import dataclass

import torch
import torch_acme
from torch import Stream, Tensor

import meshcore

# The library's codes.
DTYPES = {torch.uint8: 0, torch.int32: 1, torch.int64: 2, torch.bfloat16: 3, torch.float32: 4}
OPS = {"sum": 0, "prod": 1, "min": 2, "max": 3}


def call(function: str, *arguments: object) -> None:
    if code := getattr(torch_acme.library, function)(*arguments):
        raise OSError(code, f"{function}: {os.strerror(code)}")


def address(t: Tensor) -> c_void_p:
    return c_void_p(t.data_ptr())


@dataclass(frozen=True, kw_only=True)
class AcmeOptions(meshcore.Options):
    #: False leaves reductions to meshcore, which builds them from sends and receives.
    reduces: bool = True


class AcmeTransport(meshcore.StreamTransport):
    def __init__(self, spec: meshcore.GroupSpec) -> None:
        assert isinstance(spec.options, AcmeOptions)
        self.reduces = spec.options.reduces
        if spec.rank == 0:
            unique_id = ctypes.create_string_buffer(64)
            call("acmeGetUniqueId", unique_id)
            spec.store.set("id", unique_id.raw)
        self.comm = c_void_p()
        shared_id = spec.store.get("id")
        call("acmeCommInitRank", ctypes.byref(self.comm), spec.size, shared_id, spec.rank)

    def enqueue(self, function: str, stream: Stream, *arguments: object) -> None:
        call(function, *arguments, self.comm, c_int64(stream.stream_id))

    def send(self, t: Tensor, dst: int, stream: Stream) -> None:
        self.enqueue("acmeSend", stream, address(t), c_size_t(t.nbytes), dst)

    def recv(self, t: Tensor, src: int, stream: Stream) -> None:
        self.enqueue("acmeRecv", stream, address(t), c_size_t(t.nbytes), src)

    def group_start(self) -> None:
        call("acmeGroupStart")

    def group_end(self) -> None:
        call("acmeGroupEnd")

    def poll(self) -> None:
        call("acmeCommGetAsyncError", self.comm)

    def abort(self) -> None:
        call("acmeCommAbort", self.comm)

    def close(self) -> None:
        call("acmeCommDestroy", self.comm)

    # The rest is optional.

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return op is None or (self.reduces and dtype in DTYPES and op in OPS)

    def all_gather(self, out: Tensor, t: Tensor, stream: Stream) -> None:
        self.enqueue("acmeAllGather", stream, address(t), address(out), c_size_t(t.nbytes))

    def all_reduce(self, t: Tensor, op: str, stream: Stream) -> None:
        count, codes = c_size_t(t.numel()), (DTYPES[t.dtype], OPS[op])
        self.enqueue("acmeAllReduce", stream, address(t), address(t), count, *codes)


class AcmeBackend(meshcore.Backend):
    name = "acmeccl"
    device_types = ("acme",)
    options_class = AcmeOptions
    dtypes = frozenset(
        (*DTYPES, torch.bool, torch.int8, torch.int16, torch.float16, torch.complex64)
    )

    def connect(self, spec: meshcore.GroupSpec) -> meshcore.StreamTransport:
        return AcmeTransport(spec)


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [AcmeBackend()]
