"""JSON records that hold a checksum of their own content."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

CHECKSUM_KEY = "checksum"


def json_checksum(content: Any) -> str:
    """The XXH3-64 of the content as JSON, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in record.items() if key != CHECKSUM_KEY}
    return content | {CHECKSUM_KEY: json_checksum(content)}


def fails_checksum(record: Mapping[str, Any]) -> bool:
    """A record without one passes: format 1 does not require it."""
    return CHECKSUM_KEY in record and record[CHECKSUM_KEY] != with_checksum(record)[CHECKSUM_KEY]
