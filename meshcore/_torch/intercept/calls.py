"""Intercepts every call on a c10d backend, including those made from C++, as by DDP.

From torch 2.14 this uses a group's hooks. Before that, a kernel runs in front of each operator.
"""

import atexit
import weakref
from collections.abc import Callable
from sys import _getframe as _frame
from typing import Any

import torch

from meshcore._torch.compat import RELEASE, c10d, uses_private_names
from meshcore._torch.intercept import recording
from meshcore._torch.intercept.patches import hide_from_compiler

_HAS_HOOKS = RELEASE >= (2, 14)
_HOOK_ID = 0x6D657368

#: Maps a word in an operator's or a hook's name to the operation. The first match counts.
_OPERATIONS = {
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv")},
    "barrier": "barrier",
}
#: These operations are described by their first output, and the rest by their first input. For a
#: reduction, a broadcast or an all_gather, that tensor has the same size on all members.
_BY_OUTPUT = ("all_gather", "scatter", "recv")
_MESSAGES = ("send", "recv")

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def _operation(name: str) -> str | None:
    return next((known for word, known in _OPERATIONS.items() if word in name), None)


@uses_private_names
def attach_hooks(group: Any) -> None:
    """The hooks stay after `stop()`: removing one is unsafe while another thread makes a call."""
    if not _HAS_HOOKS or getattr(group, "is_transport", False) or group in _hooked:
        return
    kinds = getattr(torch._C._distributed_c10d, "HookOpName").__members__  # noqa: B009
    operations = {kind: _operation(name.lower()) for name, kind in kinds.items()}
    key = id(group)  # A reference would keep the group from ever being freed.

    def before(arguments: Any) -> None:
        if (recorder := recording.recorder) and (operation := operations[arguments.name]):
            by_output = operation in _BY_OUTPUT
            tensors = arguments.output_tensors if by_output else arguments.input_tensors
            peer = arguments.root if operation in _MESSAGES else -1
            recorder.enter(key, operation, tensors[0] if tensors else None, peer, _frame().f_back)

    def after(arguments: Any) -> None:
        if recorder := recording.recorder:
            recorder.returned(arguments.work)

    for hook in (before, after):
        hide_from_compiler(hook, with_callees=True)
    group.register_pre_hook(_HOOK_ID, before)
    group.register_post_hook(_HOOK_ID, after)
    _hooked.add(group)


@atexit.register
def detach_hooks(name: str | None = None) -> None:
    """Remove the hooks of one group, or of all. C++ may free a group after Python has ended."""
    for group in list(_hooked):
        if name in (None, group.group_name):
            _hooked.discard(group)
            group.unregister_pre_hook(_HOOK_ID)
            group.unregister_post_hook(_HOOK_ID)


@uses_private_names
def install_kernels() -> Callable[[], None]:
    """Returns a function that removes the kernels."""
    if _HAS_HOOKS:
        return lambda: None
    library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        operation = _operation(name) if namespace == "c10d" else None
        if operation and not name.startswith("monitored"):
            kernel = _kernel(getattr(torch.ops.c10d, name).default, operation)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


def _kernel(operator: Any, operation: str) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    group_at = names.index("process_group")
    tensor_at = 0 if operation in _BY_OUTPUT else group_at - 1  # Outputs come before inputs.
    peer_at = next((names.index(name) for name in ("dst", "src") if name in names), None)
    redispatch = operator._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    unbox_group, unbox_work = c10d().ProcessGroup.unbox, c10d().Work.unbox

    def kernel(keys: Any, *arguments: Any) -> Any:
        call = None
        if recorder := recording.recorder:
            tensor = None if operation == "barrier" else arguments[tensor_at]
            while type(tensor) is list:
                tensor = tensor[0] if tensor else None
            group = id(unbox_group(arguments[group_at]))
            caller = _frame().f_back
            peer = -1 if peer_at is None else arguments[peer_at]
            call = recorder.enter(group, operation, tensor, peer, caller)
        if call is None:
            return redispatch(keys & below, *arguments)
        try:
            result = redispatch(keys & below, *arguments)
        except BaseException as error:
            call.failed(error)
            raise
        call.returned(unbox_work(result[-1] if type(result) is tuple else result))
        return result

    hide_from_compiler(kernel, with_callees=True)
    return kernel
