"""The flags that commands share: which log to read, where a file goes, and how to choose among ties."""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from holdlight.channel import default_address
from holdlight_sidecar import source
from holdlight_sidecar.config import DEFAULT_DATA, data_folder
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.model import DEFAULTS, TIE_BREAKS, Preferences

_SYNONYMS = {"md": "markdown", "htm": "html", "txt": "text", "ndjson": "jsonl"}


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--data", type=Path, metavar="DIR", help="a sidecar's data folder, live or not")
    where.add_argument("--connect", metavar="ADDR", help="a running sidecar's address")


def locate(args: argparse.Namespace) -> tuple[Path, str | None]:
    """With neither flag: the folder that `serve` would use here, else the address that a client would."""
    data = (args.data or data_folder(os.environ)).expanduser()
    if args.data or args.connect or data != DEFAULT_DATA or data.exists():
        return data, args.connect
    return data, default_address()


def open_source(args: argparse.Namespace) -> AbstractContextManager[source.Source]:
    return source.open_source(*locate(args))


def source_flags(args: argparse.Namespace) -> list[str]:
    """Returns the flags that reach the same log, for a command to paste."""
    return ["--data", str(args.data)] if args.data else ["--connect", args.connect] if args.connect else []


def add_destination_arguments(parser: argparse.ArgumentParser, formats: Collection[str]) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write here instead of printing")
    parser.add_argument("--format", choices=list(formats), help="by default, what the file's name ends in")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def chosen_format(args: argparse.Namespace, formats: Collection[str], printed: str) -> str:
    if args.format or not args.output:
        return args.format or printed
    suffix = args.output.suffix.lower().removeprefix(".")
    if (name := _SYNONYMS.get(suffix, suffix)) not in formats:
        raise InputError(f"{args.output}: its name gives no format; pass --format {'|'.join(formats)}")
    return str(name)


def open_destination(args: argparse.Namespace) -> AbstractContextManager[IO[bytes]]:
    if args.output:
        return whole_file(args.output.expanduser(), overwrite=args.force)
    return nullcontext(sys.stdout.buffer)


@contextmanager
def whole_file(path: Path, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all. It is its owner's alone, like the log."""
    try:
        _check_destination(path, overwrite)
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".holdlight-", dir=target.parent) as folder:
            partial = Path(folder, "partial")
            partial.touch(0o600)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _check_destination(path, overwrite)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; write it somewhere else") from None


def _check_destination(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file; name a file, or leave out --output to print")
    if path.exists() and not overwrite:
        raise InputError(f"{path}: it exists; choose another name, or pass --force to replace it")


def add_preference_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing among a sweep's candidates")
    group.add_argument(
        "--axes",
        default=",".join(TIE_BREAKS),
        metavar="LIST",
        help="what chooses among tied candidates, in order; the rest follow (default: %(default)s)",
    )
    group.add_argument("--input-price", type=float, metavar="PRICE", help="of a million prompt tokens")
    group.add_argument("--output-price", type=float, metavar="PRICE", help="of a million completion tokens")
    group.add_argument(
        "--allow-flagged", action="store_true", help="let a prompt that games the grader be proposed"
    )
    group.add_argument(
        "--minutes-per-case",
        type=float,
        default=DEFAULTS.minutes_per_case,
        metavar="N",
        help="to label a new frozen case (default: %(default)g)",
    )


def preferences(args: argparse.Namespace) -> Preferences:
    given = args.axes.replace(",", " ").lower().split()
    if unknown := [axis for axis in given if axis not in TIE_BREAKS]:
        why = "among tied candidates the score never decides" if unknown[0] == "score" else "it is no axis"
        raise InputError(f"--axes has {unknown[0]!r}, but {why}; choose from {', '.join(TIE_BREAKS)}")
    for name in ("input_price", "output_price", "minutes_per_case"):
        if (value := getattr(args, name)) is not None and not (math.isfinite(value) and 0 <= value < 1e9):
            raise InputError(f"--{name.replace('_', '-')} is {value:g}; give a number from 0 up")
    axes = tuple(dict.fromkeys([*given, *TIE_BREAKS]))
    return Preferences(axes, args.input_price, args.output_price, args.allow_flagged, args.minutes_per_case)


def preference_flags(chosen: Preferences) -> list[str]:
    """Those that make `holdlight ship` choose as the report did."""
    flags = [] if chosen.axes == TIE_BREAKS else ["--axes", ",".join(chosen.axes)]
    for flag, price in (("--input-price", chosen.input_price), ("--output-price", chosen.output_price)):
        flags += [] if price is None else [flag, str(price)]
    return [*flags, "--allow-flagged"] if chosen.allow_flagged else flags
