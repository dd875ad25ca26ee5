"""Registers meshcore's operators and objects with `torch.compile`. It is loaded on use."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from meshcore._torch.compat import RELEASE, c10d, has_distributed, real_tensors, uses_private_names
from meshcore.errors import MeshcoreError

P = ParamSpec("P")
T = TypeVar("T")


@uses_private_names
def keep_in_order(operator: Any) -> None:
    """Stop the compilers from dropping, repeating or reordering calls of `operator`."""
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V
    from torch.utils.checkpoint import SAC_IGNORED_OPS

    lower = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower_after_previous(*args: Any, **kwargs: Any) -> Any:
        """Restore the order that Inductor stores by buffer name, but looks up by operation."""
        graph = V.graph
        count_before = len(graph.operations)
        result = lower(*args, **kwargs)
        previous = graph.effectful_ops.get(_EffectType.ORDERED)
        for step in graph.operations[count_before:]:
            if previous is not None and isinstance(step, ir.FallbackKernel):
                graph.additional_star_deps[step.get_operation_name()].add(previous.get_name())
        return result

    _register_effectful_op(operator, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    SAC_IGNORED_OPS.add(operator)  # A checkpoint's policy would undo `never_recomputed`.
    if RELEASE < (2, 16):
        lowering.register_lowering(operator, type_promotion_kind=None)(lower_after_previous)


def never_recomputed(fake: Callable[P, T]) -> Callable[P, T]:
    """Wrap an operator's fake kernel, so that activation checkpointing does not repeat the call.

    Only the ranks that need the result would repeat it, and they would hang. The fake kernel runs
    just before the operator's graph node is made, so it can remove the node's tag.
    """

    def untagged(*args: P.args, **kwargs: P.kwargs) -> T:
        torch.fx.traceback.get_current_meta().pop("recompute", None)
        return fake(*args, **kwargs)

    return untagged


@uses_private_names
def traced_line() -> tuple[str, int]:
    """The file and line of the innermost traced frame outside meshcore."""
    from torch._guards import TracingContext

    package = __file__.removesuffix("_torch/compiler.py")
    frames = [f for f in TracingContext.extract_stack() if not f.filename.startswith(package)]
    return (frames[-1].filename, frames[-1].lineno or 0) if frames else ("<compiled code>", 0)


def constant(function: Callable[P, T]) -> Callable[P, T]:
    """Make the compiler run `function` while tracing, and keep only its result."""
    marked: Callable[P, T] = torch.compiler.assume_constant_result(function)
    return marked


def constant_of_object(function: Callable[[object], T]) -> Callable[[object], T]:
    """Like `constant`, for a function of an object. Before torch 2.13 it breaks the graph."""
    if RELEASE >= (2, 13):
        return constant(function)
    untraced: Callable[[object], T] = torch.compiler.disable(function)
    return untraced


def reduce_op_kinds() -> list[object]:
    """All constants of `ReduceOp`, such as `ReduceOp.SUM`."""
    kinds = c10d().ReduceOp.RedOpType.__members__ if has_distributed() else ()
    return [getattr(c10d().ReduceOp, name) for name in kinds]


@uses_private_names
def call_for_tracer(tracer: Any, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a mesh method during tracing, and tell Dynamo how to represent the result's type."""
    from torch._dynamo.variables.builder import SourcelessBuilder

    result = _call_mesh_method(tracer.output.current_tx, method, *args, **kwargs)
    SourcelessBuilder._type_handlers[type(result)] = _as_variable  # type: ignore[attr-defined]
    return result


def _call_mesh_method(
    tracer: Any, method: Callable[..., T], mesh: Any, *args: Any, **kwargs: Any
) -> T:
    """Call the method on real tensors, and raise its errors inside the traced code."""
    from torch._dynamo.exc import raise_observed_exception

    mesh._mark_used_by_compiled_code()
    try:
        with real_tensors():
            return method(mesh, *args, **kwargs)
    except MeshcoreError as error:
        raise_observed_exception(type(error), tracer, args=[str(error)])


def _as_variable(tracer: Any, value: object) -> Any:
    """Give `value` a source, without which Dynamo does not trace an object's attributes."""
    from torch._dynamo.source import GlobalWeakRefSource
    from torch._dynamo.variables import VariableTracker

    name = tracer.store_global_weakref_by_id("__meshcore", value)
    return VariableTracker.build(tracer, value, GlobalWeakRefSource(name))


def extend_mesh_variable(variable: Any, subclass: type, lookups: Sequence[str]) -> None:
    """Add a guard and the methods `lookups` to Dynamo's class for meshes, before torch 2.12."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    construct, call = variable.__init__, variable.call_method

    def guarded(self: Any, value: Any, **keywords: Any) -> None:
        construct(self, value, **keywords)
        if self.source and issubclass(type(value), subclass):
            guard_id = AttrSource(self.source, "_compile_guard_id")
            install_guard(guard_id.make_guard(GuardBuilder.EQUALS_MATCH))

    def call_method(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in lookups or kwargs or not issubclass(type(self.value), subclass):
            return call(self, tracer, name, args, kwargs)
        constants = [argument.as_python_constant() for argument in args]
        method = getattr(subclass, name).__wrapped__
        return _as_variable(tracer, _call_mesh_method(tracer, method, self.value, *constants))

    variable.__init__, variable.call_method = guarded, call_method
