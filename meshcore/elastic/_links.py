"""`Links`: what elastic training opens on each world."""

from collections.abc import Sequence

from meshcore._mesh.mesh import init_device_mesh
from meshcore._plugins.choice import Choice
from meshcore._shrink.roster import Contact
from meshcore._store.codec import decode, encode
from meshcore._world import devices, teardown
from meshcore._world.group_cache import Request
from meshcore._world.state import WorldState
from meshcore.backend import Options
from meshcore.elastic._sentinel import Sentinel


class Links:
    def __init__(self, world: WorldState, sentinel: Sentinel) -> None:
        """Collective."""
        self.world = world
        #: Each rank's host. The first exchange on the world fills it in.
        self.hosts: Sequence[str] = ()
        everyone, timeout = tuple(range(world.size)), world.choice.timeout
        choice = Choice(None, Options(timeout=timeout, share=False))
        request = Request(everyone, devices.CPU, choice, "the snapshots", "snapshots")
        _post_contact(world)
        with world.collective(everyone, "starting elastic training", timeout, {}) as agreement:
            self._bulk = world.groups.open(agreement, "snapshots", request)
        #: For host memory. It is not shared with any mesh, since another thread uses it.
        self.bulk = self._bulk.communicator
        if world.enrolment and world.size > 1:
            sentinel.watch(world.enrolment.participant().membership, _next_contact(world))
        #: On the rank's device, where a call also shows whether an earlier one was aborted.
        self.control = init_device_mesh(world.device.type, (-1,)).comm()

    def conclude(self) -> None:
        """Collective. Unlike a barrier, it succeeds or fails on all ranks alike."""
        world, purpose = self.world, "ending elastic training"
        with world.agreement(range(world.size), purpose, world.choice.timeout) as agreement:
            agreement.conclude(True)

    def close(self) -> None:
        teardown.discard(self.world.groups.remove([self._bulk]))


def _post_contact(world: WorldState) -> None:
    """Contacts go through the store, since a call on a device could wait for a dead rank."""
    if world.enrolment and (client := world.diagnoser.client):
        contact = encode(world.enrolment.participant().shared.endpoint.contact)
        client.call(lambda store: store.set_once(f"contact/{world.rank}", contact))


def _next_contact(world: WorldState) -> Contact:
    client, rank = world.diagnoser.client, (world.rank + 1) % world.size
    assert client
    return decode(client.call(lambda store: store.get(f"contact/{rank}")), Contact).renumbered(rank)
