"""TLS between hosts, with a key derived from the deployment's secret in place of certificates."""

import hashlib

import pynng
from pynng import lib

_IDENTITY = b"streamflow"


def listen(socket: pynng.Socket, ip: str, secret: bytes) -> str:
    """Listens on that interface alone, at a port that the system picks. Returns the URL."""
    host = f"[{ip}]" if ":" in ip else ip
    socket.tls_config = _config(pynng.TLSConfig.MODE_SERVER, secret)
    return str(socket.listen(f"tls+tcp://{host}:0").url)


def dial(socket: pynng.Socket, url: str, secret: bytes) -> None:
    socket.tls_config = _config(pynng.TLSConfig.MODE_CLIENT, secret)
    socket.dial(url, block=False)


def _config(mode: int, secret: bytes) -> pynng.TLSConfig:
    """Has no certificate to present or trust, so a handshake needs the key at both ends."""
    config = pynng.TLSConfig(mode)
    key = hashlib.blake2b(b"tls", key=secret, digest_size=32).digest()
    # pynng has no method that sets a pre-shared key.
    pynng.check_err(lib.nng_tls_config_psk(config._tls_config, _IDENTITY, key, len(key)))
    return config
