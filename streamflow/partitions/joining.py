"""How a process, front or worker, takes its place in a deployment's network."""

from ..errors import TopologyError
from ..topology import Topology
from ..transport.link import Address, Link
from ..transport.mirrors import Mirrors
from ..transport.postbox import Postbox
from .host import FRONT


def open_link(topology: Topology, postbox: Postbox, secret: bytes, address: Address, ip: str | None) -> Link:
    """Without an `ip`, everything is on one host."""
    mirrors = None
    if ip and topology.between_hosts == "mooncake":
        remote = [name for name, worker in topology.workers.items() if worker.host != address.host]
        if postbox.name != FRONT:
            remote.append(FRONT)
        try:
            mirrors = Mirrors(ip, postbox.arenas[postbox.name], remote)
        except (ImportError, OSError) as error:
            raise TopologyError(f"between_hosts: Mooncake cannot start: {error}. Use `nng`.") from None
    return Link(postbox, secret, address, ip, mirrors)
