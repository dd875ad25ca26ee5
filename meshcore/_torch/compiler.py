"""What `torch.compile` must be told of meshcore's objects. Importing this does not import it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from meshcore._torch.compat import RELEASE, c10d, has_distributed, real_tensors, uses_private_names
from meshcore.errors import MeshcoreError

P = ParamSpec("P")
T = TypeVar("T")


@uses_private_names
def keep_in_order(operator: Any) -> None:
    """No compiler may drop, repeat or reorder its calls."""
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V
    from torch.utils.checkpoint import SAC_IGNORED_OPS

    lower = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower_after_previous(*args: Any, **kwargs: Any) -> Any:
        """Inductor files an effect's order by buffer and looks it up by operation, so loses it."""
        graph, known = V.graph, len(V.graph.operations)
        result = lower(*args, **kwargs)
        previous = graph.effectful_ops.get(_EffectType.ORDERED)
        for step in graph.operations[known:]:
            if previous is not None and isinstance(step, ir.FallbackKernel):
                graph.additional_star_deps[step.get_operation_name()].add(previous.get_name())
        return result

    _register_effectful_op(operator, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    SAC_IGNORED_OPS.add(operator)  # A checkpoint's policy would undo `never_recomputed`.
    if RELEASE < (2, 16):
        lowering.register_lowering(operator, type_promotion_kind=None)(lower_after_previous)


def never_recomputed(fake: Callable[P, T]) -> Callable[P, T]:
    """For an operator's fake kernel, which runs just before the operator's node is made.

    Under activation checkpointing, only the ranks that need its result would repeat the call.
    """

    def untagged(*args: P.args, **kwargs: P.kwargs) -> T:
        torch.fx.traceback.get_current_meta().pop("recompute", None)
        return fake(*args, **kwargs)

    return untagged


@uses_private_names
def traced_line() -> tuple[str, int]:
    """The innermost line being traced that is not meshcore's."""
    from torch._guards import TracingContext

    package = __file__.removesuffix("_torch/compiler.py")
    frames = [f for f in TracingContext.extract_stack() if not f.filename.startswith(package)]
    return (frames[-1].filename, frames[-1].lineno or 0) if frames else ("<compiled code>", 0)


def constant(function: Callable[P, T]) -> Callable[P, T]:
    """The compiler runs it while tracing, and keeps only the result."""
    marked: Callable[P, T] = torch.compiler.assume_constant_result(function)
    return marked


def constant_of_object(function: Callable[[object], T]) -> Callable[[object], T]:
    """As `constant`. Older compilers can pass it no object, and so break the graph."""
    if RELEASE >= (2, 13):
        return constant(function)
    untraced: Callable[[object], T] = torch.compiler.disable(function)
    return untraced


def reduce_op_kinds() -> list[object]:
    """`ReduceOp.SUM` and its kin."""
    kinds = c10d().ReduceOp.RedOpType.__members__ if has_distributed() else ()
    return [getattr(c10d().ReduceOp, name) for name in kinds]


@dataclass
class _Lookup:
    run: Callable[[], object]


def looked_up_while_tracing(method: Callable[P, T]) -> Callable[P, T]:
    """For a mesh's method that the compiler calls for real, and whose result is no constant."""

    @wraps(method)
    def look_up(*args: P.args, **kwargs: P.kwargs) -> Any:
        if is_dynamo_compiling():  # It was reached in some other way than as a mesh's member.
            return torch.compiler.disable(method)(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch._dynamo.variables"):
            return _for_tracer(_Lookup(partial(_marking_mesh, method, *args, **kwargs)))
        return method(*args, **kwargs)

    return look_up


def _marking_mesh(method: Callable[..., T], mesh: Any, *args: Any, **kwargs: Any) -> T:
    mesh._tie_compiled_code()
    return method(mesh, *args, **kwargs)


@uses_private_names
def _for_tracer(lookup: _Lookup) -> _Lookup:
    from torch._dynamo.variables.builder import SourcelessBuilder

    SourcelessBuilder._type_handlers[_Lookup] = _traced_result  # type: ignore[attr-defined]
    return lookup


def _traced_result(tracer: Any, lookup: _Lookup) -> Any:
    """The compiler follows an object's attributes only if it can fetch that object again."""
    from torch._dynamo.exc import raise_observed_exception
    from torch._dynamo.source import GlobalWeakRefSource
    from torch._dynamo.variables import VariableTracker

    try:
        with real_tensors():
            found = lookup.run()
    except MeshcoreError as error:
        raise_observed_exception(type(error), tracer, args=[str(error)])
    name = tracer.store_global_weakref_by_id("__meshcore", found)
    return VariableTracker.build(tracer, found, GlobalWeakRefSource(name))


def teach_mesh_variable(variable: Any, subclass: type, lookups: Sequence[str]) -> None:
    """Before torch 2.12 the compiler has a class for meshes, with a fixed set of members."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    construct, call = variable.__init__, variable.call_method

    def guarded(self: Any, value: Any, **keywords: Any) -> None:
        construct(self, value, **keywords)
        if self.source and issubclass(type(value), subclass):
            tie = AttrSource(self.source, "_compiled_code_tie")
            install_guard(tie.make_guard(GuardBuilder.EQUALS_MATCH))

    def call_method(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in lookups or kwargs or not issubclass(type(self.value), subclass):
            return call(self, tracer, name, args, kwargs)
        constants = [argument.as_python_constant() for argument in args]
        method = getattr(subclass, name)
        return _traced_result(
            tracer, _Lookup(partial(_marking_mesh, method, self.value, *constants))
        )

    variable.__init__, variable.call_method = guarded, call_method
