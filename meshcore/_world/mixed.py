"""What ranks compare in a job that may mix device types, because it names a composite backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._store.agreement import Agreement
from meshcore._store.proposals import Proposal
from meshcore._world.group_cache import Request, mixture_of
from meshcore.backend import Options


@dataclass(frozen=True)
class _DeviceTypes:
    by_rank: list[str]


def _concatenate(proposals: list[Proposal[_DeviceTypes]]) -> _DeviceTypes:
    return _DeviceTypes([proposal.offer.by_rank[0] for proposal in proposals])


def gather_device_types(agreement: Agreement, step: str, own: str) -> list[str]:
    """Collective over the world. Returns every rank's device type."""
    return agreement.round(f"{step}/device types", _DeviceTypes([own]), _concatenate).by_rank


def compare_within_type(
    agreement: Agreement, step: str, types: Sequence[str], rank: int, claims: dict[str, str]
) -> None:
    """Ranks have the backends of their own devices, so compare `claims` only among equals."""
    equals = [member for member in agreement.members if types[member] == types[rank]]
    agreement.round(f"{step}/within type", True, same=claims, among=equals)


def default_request(
    agreement: Agreement, request: Request, rank: int, claims: dict[str, str]
) -> Request:
    """Collective over the world. Adapts the request for torch's default group to all devices."""
    types = gather_device_types(agreement, "world", request.device.type)
    compare_within_type(agreement, "world", types, rank, claims)
    request = replace(request, mixture=mixture_of(types))
    if request.mixture and not catalog.is_composite(request.choice.name):
        return replace(request, choice=Choice(None, Options(timeout=request.choice.timeout)))
    return request
