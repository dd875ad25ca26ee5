"""A release of torch that has a new way to communicate needs a new form here."""

import inspect

import pytest

from integration.transports.like_gloo import (
    beyond_gloo,
    collectives,
    functional,
    groups,
    messages,
    methods,
)
from integration.transports.like_gloo.cases import OWNERS

pytestmark = pytest.mark.bridge

_LEFT_OUT = {
    "only reads or sets something in this process": """
        dist.get_backend dist.get_backend_config dist.get_debug_level dist.get_global_rank
        dist.get_default_backend_for_device dist.get_group_rank dist.get_node_local_rank
        dist.get_pg_count dist.get_process_group_ranks dist.get_rank dist.get_world_size
        dist.is_available dist.is_backend_available dist.is_gloo_available dist.is_initialized
        dist.is_mpi_available dist.is_nccl_available dist.is_torchelastic_launched
        dist.is_ucc_available dist.is_xccl_available dist.record_comm dist.supports_complex
        dist.register_rendezvous_handler dist.set_debug_level dist.set_debug_level_from_env
        dist.get_backend_impl group.get_backend
        group.boxed group.unbox group.get_group_store group.name group.rank group.size
    """,
    "starts or ends a job or a group, as the tests of the tools and of groups do": """
        dist.init_process_group dist.destroy_process_group dist.init_device_mesh dist.rendezvous
        group.abort group.shutdown
    """,
    "is a capability that a backend declares, and torch asks about first": """
        group.reconfigure group.get_reconfigure_handle group.new_window
        group.register_abort_hook group.unregister_abort_hook
    """,
    "needs a terminal": "dist.breakpoint",
    "is for groups that are bound to a device": "dist.shrink_group",
    "joins the groups of two jobs": "group.merge_remote_group",
}


def test_every_public_call_has_a_form():
    modules = (beyond_gloo, collectives, functional, groups, messages, methods)
    covered = {name for module in modules for form in module.FORMS for name in form.covers}
    public = {
        f"{prefix}.{name}"
        for prefix in ("dist", "group", "nn")
        for name in dir(OWNERS[prefix])
        if not name.startswith("_") and name != "reduce_op"  # Accessing it warns.
        if inspect.isroutine(getattr(OWNERS[prefix], name))
    }
    assert {"dist.all_reduce", "group.allreduce", "nn.all_reduce"} <= public
    missing = public - covered - set(" ".join(_LEFT_OUT.values()).split())
    assert not missing, f"Give each a form, or a reason to have none: {sorted(missing)}"
