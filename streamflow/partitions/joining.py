"""How a process, front or worker, takes its place in a deployment's network."""

import importlib.util
import logging

from ..errors import TopologyError
from ..topology import Topology
from ..transport.link import Address, Link
from ..transport.mirrors import Mirrors
from ..transport.postbox import Postbox
from .host import FRONT

log = logging.getLogger(__name__)


def open_link(topology: Topology, postbox: Postbox, secret: bytes, address: Address, ip: str | None) -> Link:
    """Without an `ip`, everything is on one host."""
    mirrors, wanted = None, topology.between_hosts
    if ip and (wanted == "mooncake" or (wanted == "auto" and importlib.util.find_spec("mooncake"))):
        remote = [name for name, worker in topology.workers.items() if worker.host != address.host]
        try:
            mirrors = Mirrors(ip, postbox.arenas[postbox.name], remote + [FRONT] * (postbox.name != FRONT))
        except (ImportError, OSError) as error:
            if wanted == "mooncake":
                raise TopologyError(f"between_hosts: Mooncake cannot start: {error}. Use `nng` or `auto`.") from None
            log.warning("Mooncake cannot start, so tensors go between hosts by nng: %s", error)
    return Link(postbox, secret, address, ip, mirrors)
