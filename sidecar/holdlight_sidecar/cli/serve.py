"""`holdlight serve`"""

import argparse

from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings
from holdlight_sidecar.server.serve import serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> None:
    serve(read_settings(args))
