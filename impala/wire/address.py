"""HOST:PORT, as people write it."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from impala.errors import UsageError

DEFAULT_PORT = 47000
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, lowest_port: int = 1, usual_port: int = DEFAULT_PORT) -> Self:
        """Read HOST:PORT, [IPv6]:PORT or a bare host."""
        pattern = r"(?:tcp://)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+|\*))(?::(?P<port>[0-9]{1,9}))?/?"
        match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
        if match is None or (match["host"] or "").isdigit():
            examples = f"127.0.0.1:{usual_port} or [::1]:{usual_port}"
            raise UsageError(f"{text!r} is not an address; write HOST:PORT, as in {examples}")
        port = int(match["port"] or usual_port)
        if not lowest_port <= port <= 65535:  # ZeroMQ would take it without complaint.
            raise UsageError(f"the port in {text!r} should be from 1 to 65535")
        host = match["ipv6"] or match["host"]
        return cls("0.0.0.0" if host == "*" else host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def resolve(self) -> list[Self]:
        """Look the host up now, IPv4 first. Gives nothing for an unknown name."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        hosts = dict.fromkeys(str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0]))
        return [self._replace(host=self.host if self.is_ipv6 else host) for host in hosts]

    @property
    def is_loopback(self) -> bool:
        found = self.resolve()
        return bool(found) and all(ipaddress.ip_address(address.host).is_loopback for address in found)
