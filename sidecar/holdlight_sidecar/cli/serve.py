"""`holdlight serve`"""

import argparse
import os
from pathlib import Path

from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.server.serve import serve
from holdlight_sidecar.server.settings import Settings, load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="settings file (default: holdlight.toml, if it exists)")
    add_flags(parser, Settings)


def run(args: argparse.Namespace) -> None:
    settings = load_settings(given(args, Settings), os.environ, args.config)
    configure_logging(as_json=settings.log_json)
    serve(settings)
