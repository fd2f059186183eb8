"""Joins a process, the front or a worker, to its deployment's network."""

from collections.abc import Mapping

from ..errors import TopologyError
from ..topology import Topology
from ..transport.arena import map_arena
from ..transport.link import Link
from ..transport.mooncake import Mirrors
from ..transport.packets import Address
from ..transport.serializer import Serializer
from .protocol import FRONT, Message


def open_link(
    topology: Topology,
    place: str,
    arenas: Mapping[str, int],
    secret: bytes,
    address: Address,
    ip: str | None,
) -> Link[Message]:
    """`arenas` has the descriptors of its host's shared memory. With no `ip` there is one host."""
    mapped = {name: map_arena(descriptor) for name, descriptor in arenas.items()}
    serializer: Serializer[Message] = Serializer(place, mapped, Message)
    mirrors = None
    if ip and topology.between_hosts == "mooncake":
        remote = [name for name, worker in topology.workers.items() if worker.host != address.host]
        if place != FRONT:
            remote.append(FRONT)
        try:
            mirrors = Mirrors(ip, mapped[place], remote)
        except (ImportError, OSError) as error:
            raise TopologyError(
                f"between_hosts: Mooncake cannot start: {error}. Use `nng`."
            ) from None
    return Link(serializer, secret, address, ip, mirrors)
