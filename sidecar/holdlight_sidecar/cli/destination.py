"""The flags that say where a command's file goes, and in what format."""

import argparse
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reports.whole_file import whole_file

_SYNONYMS = {"md": "markdown", "htm": "html", "txt": "text", "ndjson": "jsonl"}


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
