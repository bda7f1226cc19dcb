"""HOST:PORT, as people write it."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from impala.errors import UsageError

DEFAULT_PORT = 47000
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"

_PATTERN = re.compile(
    r"""
    (?:tcp://)?
    (?: \[ (?P<ipv6>[\w:.%]+) \] | (?P<host>[\w.-]+|\*) )
    (?: : (?P<port>[0-9]{1,9}) )?
    /?
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, lowest_port: int = 1, usual_port: int = DEFAULT_PORT) -> Self:
        """Read HOST:PORT, [IPv6]:PORT or a bare host. The host `*` stands for every interface."""
        match = _PATTERN.fullmatch(text.strip())
        if match is None or (match["host"] or "").isdigit():  # A bare number is most likely meant as a port.
            examples = f"127.0.0.1:{usual_port} or [::1]:{usual_port}"
            raise UsageError(f"{text!r} is not an address; write HOST:PORT, as in {examples}")
        port = int(match["port"] or usual_port)
        if not lowest_port <= port <= 65535:  # ZeroMQ would accept it without complaint.
            raise UsageError(f"the port in {text!r} should be from 1 to 65535")
        host = match["ipv6"] or match["host"]
        return cls("0.0.0.0" if host == "*" else host, port)

    def __str__(self) -> str:
        if self.is_ipv6:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        found = self.resolve()
        return bool(found) and all(ipaddress.ip_address(address.host).is_loopback for address in found)

    def resolve(self) -> list[Self]:
        """Look the host up now, and return its numeric addresses, IPv4 first. An unknown name has none."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        if self.is_ipv6:  # It is numeric already, and the lookup would drop a zone such as %eth0.
            return [self]
        by_family = sorted(found, key=lambda entry: entry[0])
        hosts = dict.fromkeys(str(socket_address[0]) for *_, socket_address in by_family)
        return [self._replace(host=host) for host in hosts]
