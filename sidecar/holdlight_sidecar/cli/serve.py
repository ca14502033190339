"""`holdlight serve`"""

import argparse

from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings
from holdlight_sidecar.server.serve import serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "holdlight serve [--model MODEL --frozen FILE] [options]"
    parser.epilog = "--max-tokens is also HOLDLIGHT_MAX_TOKENS, or max_tokens in holdlight.toml; and so on."
    add_settings_arguments(parser, listed=True)


def run(args: argparse.Namespace) -> None:
    serve(read_settings(args))
