"""torch's version, and small helpers that use its private names."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from meshcore._util.formatting import format_error
from meshcore.errors import UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
NEWEST_TESTED = (2, 16)
#: This costs a tenth as much as `torch.no_grad`.
set_grad_enabled = torch._C._set_grad_enabled


def uses_private_names(function: Callable[P, T]) -> Callable[P, T]:
    """On a torch newer than any tested, report a changed name or signature as unsupported."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError, TypeError) as error:
            if RELEASE <= NEWEST_TESTED:
                raise
            newest = ".".join(map(str, NEWEST_TESTED))
            raise UnsupportedError(
                f"torch {torch.__version__} has changed a private name that meshcore uses "
                f"({format_error(error)}). This meshcore was tested up to torch {newest}: "
                f"upgrade torch-meshcore, or install torch {newest}."
            ) from error

    return guarded


def has_distributed() -> bool:
    return torch.distributed.is_available()


@functools.cache
def c10d() -> Any:
    """torch's `distributed_c10d` module."""
    if not has_distributed():
        raise UnsupportedError(
            "This torch was built without torch.distributed, so only layouts and a one-rank "
            "comm() work. Install a build that has it, such as any of the Linux wheels."
        )
    return importlib.import_module("torch.distributed.distributed_c10d")


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend dispatch modes such as `FakeTensorMode`, so that new tensors hold values."""
    with dispatch_modes_off(), torch.device("cpu"):
        yield


@uses_private_names
def dispatch_modes_off() -> Any:
    return torch._C._DisableTorchDispatch()


def holds_values(tensor: torch.Tensor) -> bool:
    """False for meta and fake tensors."""
    return not tensor.is_meta and not hasattr(tensor, "fake_mode")


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def wraps_another(tensor: torch.Tensor) -> bool:
    """Whether the values are in an inner tensor, as with a functional collective's result."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and holds_values(tensor)


@uses_private_names
def read_reduce_op(op: Any) -> tuple[str, Any] | None:
    """The name and the PREMUL_SUM factor of a `ReduceOp`, or None if `op` is something else."""
    if not has_distributed():
        return None
    reduce_op = c10d().ReduceOp
    if type(op) is reduce_op.RedOpType:
        return _name_of(op), None
    if type(op) is reduce_op:
        name = _name_of(op.op)
        return name, op.__getstate__()[1] if name == "premul_sum" else None
    return None


@functools.cache
def _name_of(kind: Any) -> str:
    return str(kind.name).lower().replace("product", "prod")
