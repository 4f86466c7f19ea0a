"""Where a server listens, and who may call it."""

import ipaddress
import re
from dataclasses import dataclass, field

from snugfit.spec.checks import check_count
from snugfit.spec.errors import InputError

MAX_QUEUE = 512


@dataclass(frozen=True)
class Serving:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    no_api_key: bool
    allowed_hosts: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    queue: int

    def __post_init__(self) -> None:
        check_count("port", self.port, 0, 65535)
        check_count("queue", self.queue, 0, MAX_QUEUE)
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("The API key must be printable ASCII without spaces, and not empty.")
        if self.api_key and self.no_api_key:
            raise InputError("There is an API key, so --no-api-key cannot be given.")
        if not (is_loopback(self.host) or self.api_key or self.no_api_key):
            raise InputError(
                f"Other machines can reach {self.host[:60]!r}. Give --api-key, or --no-api-key to let anyone use it."
            )
        if wrong := [each for each in self.allowed_origins if not re.fullmatch(r"[\w+.-]+://[^/\s*]+", each)]:
            raise InputError(f"{wrong[0][:60]!r} is not an origin, such as http://localhost:3000.")


def address_of(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    return name.lower() == "localhost" or ((address := address_of(name)) is not None and address.is_loopback)
