"""The rows of a Parquet file, within the memory limit: only the columns that are needed, a few rows at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from snugfit.data.rows import MAX_RECORD_CHARS, Reading, column_name
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.sizes import KIB, MIB, format_size
from snugfit.system import host

BATCH_ROWS = 32
PAGE_COPIES = 4  # compressed, unpacked, decoded into a dictionary, and in a batch
FREE_PAGE_BYTES = 8 * MIB  # pages this small need no room of their own in a plan


def parquet_rows(path: Path, reading: Reading) -> Iterator[tuple[dict[str, Any], str]]:
    """A column that is not wanted has None in every row."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's allocator never returns freed memory
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=256 * KIB, pre_buffer=False, page_checksum_verification=True) as file:
            names, number = file.schema_arrow.names, 0
            wanted = [name for name in names if reading.wanted(column_name(name))]
            page_bytes = _check_pages(path, file.metadata, wanted, reading.limit_bytes)
            count = min(
                max(BATCH_ROWS * MIB // max(page_bytes, 1), 1), BATCH_ROWS
            )  # each row may repeat a page-sized value
            for batch in file.iter_batches(count, columns=wanted, use_threads=False):
                for index in range(batch.num_rows):
                    number, row = number + 1, batch.slice(index, 1)
                    if row.nbytes > 4 * MAX_RECORD_CHARS:
                        raise InputError(f"{path}, row {number:,}, is longer than {MAX_RECORD_CHARS:,} characters.")
                    values = {name: _unpadded(row[name].to_pylist()[0]) for name in wanted}
                    yield dict.fromkeys(names) | values, f"{path}, row {number:,}"
            if wanted and number != file.metadata.num_rows:
                raise OSError(f"it holds {number:,} of its {file.metadata.num_rows:,} rows")
    except (pyarrow.ArrowException, OSError, UnicodeError, LookupError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {summarize(error)}") from error
    host.unmap_library_code(Path(pyarrow.__file__).resolve().parent)


def _unpadded(value: Any) -> Any:
    """Removes padding: Parquet gives every object the keys of all the others, with nulls."""
    if isinstance(value, list):
        return [*map(_unpadded, value)]
    return (
        {key: _unpadded(each) for key, each in value.items() if each is not None} if isinstance(value, dict) else value
    )


def _check_pages(path: Path, metadata: Any, wanted: list[str], limit_bytes: int | None) -> int:
    """Returns the most bytes of pages that are unpacked at once. A page is unpacked whole, however large it is."""
    largest = 0
    with path.open("rb") as file:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = (group.column(index) for index in range(group.num_columns))
            read = [c for c in chunks if any(f"{c.path_in_schema}.".startswith(f"{name}.") for name in wanted)]
            if any(chunk.num_values > MAX_RECORD_CHARS * max(group.num_rows, 1) for chunk in read):
                raise InputError(f"{path} has rows that are longer than {MAX_RECORD_CHARS:,} characters.")
            largest = max(largest, sum(max(_page_sizes(file, chunk), default=0) for chunk in read))
    if largest > FREE_PAGE_BYTES and PAGE_COPIES * largest > host.limit_bytes(limit_bytes) - host.resident_bytes():
        raise InputError(
            f"{path} has pages of {format_size(largest)}, and reading one takes {format_size(PAGE_COPIES * largest)}, "
            "which is more than the limit leaves. Raise --memory, or save it as JSON Lines or with smaller row groups."
        )
    return largest


def _page_sizes(file: BinaryIO, chunk: Any) -> Iterator[int]:
    """Uncompressed page sizes, read from the page headers because pyarrow does not expose them."""
    if chunk.total_uncompressed_size <= FREE_PAGE_BYTES // 8:
        yield chunk.total_uncompressed_size
        return
    start = file.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
    while file.tell() < start + chunk.total_compressed_size:
        header = _thrift_struct(file)  # a PageHeader, whose fields 2 and 3 are the page's sizes
        yield header[2]
        file.seek(max(header[3], 0), os.SEEK_CUR)


def _thrift_struct(file: BinaryIO) -> dict[int, int]:
    """A Thrift compact struct's integer fields, by number. A page header has no lists, maps or floats."""
    fields, number = {}, 0
    while byte := file.read(1)[0]:
        number, kind = number + (byte >> 4) if byte >> 4 else _signed(_varint(file)), byte & 15
        if kind in (4, 5, 6):
            fields[number] = _signed(_varint(file))
        elif kind == 8:
            file.seek(min(_varint(file), 2**40), os.SEEK_CUR)
        elif kind == 12:
            _thrift_struct(file)
        elif kind not in (1, 2):  # true and false
            raise OSError("the header of a page is damaged")
    return fields


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        value |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            break
    return value


def _signed(zigzag: int) -> int:
    return zigzag >> 1 ^ -(zigzag & 1)
