"""The flags that say which log a command reads."""

import argparse
import os
from contextlib import AbstractContextManager
from pathlib import Path

from holdlight.channel import default_address
from holdlight_sidecar import source
from holdlight_sidecar.config import DEFAULT_DATA, data_folder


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
