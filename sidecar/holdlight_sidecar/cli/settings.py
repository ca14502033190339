"""The sidecar's settings as a command's flags."""

import argparse
import os
from pathlib import Path

from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.settings import Settings, load_settings


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="settings file (default: holdlight.toml, if it exists)")
    add_flags(parser, Settings)


def read_settings(args: argparse.Namespace) -> Settings:
    """Also sets up logging as they ask."""
    settings = load_settings(given(args, Settings), os.environ, args.config)
    configure_logging(as_json=settings.log_json)
    return settings


def refuse_unused_settings(args: argparse.Namespace, address: str) -> None:
    """Refuses flags for a sidecar that is already running, which would be passed over in silence."""
    if unused := sorted(given(args, Settings).keys() - {"data", "model", "log_json"}):
        raise InputError(
            f"--{unused[0].replace('_', '-')}: the sidecar at {address} is running with settings of its own;"
            " leave this out, or give another --data folder"
        )
