"""Streaming a query's rows as Parquet, JSON or CSV. The first batch, empty or not, gives the columns."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain, pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.reader import in_groups

ROW_GROUP_BYTES = 32 * 2**20
# A leading apostrophe gets one too, so that dropping the first always gives the text back.
_FORMULA = r"^([\s\p{Z}]*[=+\-@＝＋－＠]|[\t\r'])"  # noqa: RUF001

Batches = Iterator[pa.RecordBatch]


def plain_values(column: pa.Array) -> list[Any]:
    """As values that JSON has."""
    if pa.types.is_string(column.type) or pa.types.is_integer(column.type):
        return list(column.to_pylist())
    return list(map(plain, column.to_pylist(maps_as_pydicts="strict")))


def json_rows(batches: Batches) -> Iterator[list[str]]:
    """Each batch's rows as JSON objects."""
    schema, batches = _distinct_columns(batches)
    template = "{" + ", ".join(json.dumps(name).replace("%", "%%") + ": %s" for name in schema.names) + "}"
    for batch in batches:
        yield list(map(template.__mod__, zip(*map(_json_values, batch.columns), strict=True)))


def _json_values(column: pa.Array) -> list[str]:
    """A column at a time, since an encoder's set-up costs more than a small value does."""
    kind, encode = column.type, json.JSONEncoder().encode
    if pa.types.is_string(kind) or pa.types.is_timestamp(kind):
        # A group's prompt and a step's time come in runs.
        runs = pc.run_end_encode(column)
        texts = np.array(list(map(encode, plain_values(runs.values))), object)
        return list(texts.repeat(np.diff(runs.run_ends.to_numpy(), prepend=0)))
    if len(column) and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return encode(plain_values(column))[1:-1].split(", ")
    if pa.types.is_map(kind) and pa.types.is_string(kind.key_type) and not column.null_count:
        pairs = list(map("{}: {}".format, _json_values(column.keys), _json_values(column.items)))
        return [
            "{" + ", ".join(pairs[start:end]) + "}" for start, end in pairwise(column.offsets.to_pylist())
        ]
    return list(map(encode, plain_values(column)))


def write_jsonl(batches: Batches, file: IO[bytes]) -> None:
    for rows in json_rows(batches):
        file.write("\n".join([*rows, ""]).encode())


def write_csv(batches: Batches, file: IO[bytes]) -> None:
    schema, batches = _distinct_columns(batches)
    names = _csv_column(pa.array(schema.names)).to_pylist()
    for index, batch in enumerate(batches):
        cells = pa.record_batch(list(map(_csv_column, batch.columns)), names)
        sink = pa.BufferOutputStream()
        csv.write_csv(cells, sink, csv.WriteOptions(include_header=not index))
        file.write(sink.getvalue())


def write_parquet(batches: Batches, file: IO[bytes]) -> None:
    schema, batches = _distinct_columns(batches)
    try:
        with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in in_groups(batches, ROW_GROUP_BYTES):
                writer.write_table(pa.Table.from_batches(group, schema))
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"Parquet cannot hold one of the columns ({error}); cast it to VARCHAR") from None


WRITERS: dict[str, Callable[[Batches, IO[bytes]], None]] = {
    "parquet": write_parquet,
    "jsonl": write_jsonl,
    "csv": write_csv,
}


def _distinct_columns(batches: Batches) -> tuple[pa.Schema, Batches]:
    first = next(batches)
    [(name, count)] = Counter(first.schema.names).most_common(1)
    if count > 1:
        raise InputError(f"the query has {count} columns called {name!r}; rename them with AS")
    return first.schema, chain([first], batches)


def _csv_column(column: pa.Array) -> pa.Array:
    kind = column.type
    if any(is_a(kind) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        return column
    if not pa.types.is_string(kind):
        values = plain_values(column)
        texts = [each if each is None or isinstance(each, str) else json.dumps(each) for each in values]
        column = pa.array(texts, pa.string())
    risky = pc.match_substring_regex(column, _FORMULA)
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


def plain(value: object) -> object:
    """As a value that JSON has."""
    match value:
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case None | str() | int():
            return value
        case dict():
            return {str(key): plain(each) for key, each in value.items()}
        case pa.MonthDayNano():
            return f"P{value.months}M{value.days}DT{value.nanoseconds / 1e9:f}S"
        case list() | tuple():
            return list(map(plain, value))
        case bytes():
            return value.hex()
        case Decimal():
            return float(value) if value.as_tuple().exponent else int(value)
        case datetime():
            return value.replace(tzinfo=value.tzinfo or UTC).isoformat()
        case _:
            return str(value)
