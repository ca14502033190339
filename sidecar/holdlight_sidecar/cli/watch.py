"""`holdlight watch`"""

import argparse
import asyncio
import signal
import sys

from holdlight.channel import split_address
from holdlight_sidecar.cli.arguments import add_source_arguments, locate
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.tui.app import Watch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--run", metavar="NAME", help="open this run, as soon as it exists")


def run(args: argparse.Namespace) -> int:
    data, address = locate(args)
    if address:
        try:
            split_address(address)
        except ValueError as error:
            raise InputError(f"--connect: {error}") from None
    elif data.is_file():
        raise InputError(f"{data}: not a folder; give --data the folder that `holdlight serve` used")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("watch needs a terminal; `holdlight status` and `holdlight report` print instead")
    app = Watch(data, address, args.run)
    asyncio.run(_show(app))
    return app.return_code or 0


async def _show(app: Watch) -> None:
    # Told to stop, it must still hand the terminal back as it found it.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, app.exit)
    await app.run_async()
