"""The sidecar's settings as a command's flags."""

import argparse
import os
from pathlib import Path

from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.sets.options import FrozenOptions, JudgeOptions
from holdlight_sidecar.settings import Settings, load_settings


def settings_by_topic() -> dict[str, list[str]]:
    """The name of every setting, once, under the heading that the help and the manual give it."""
    endpoint = [*_starting_with("endpoint"), "plain_http_key"]
    elsewhere = {"model", *endpoint, *_starting_with("ray")}
    topics = {
        "Model and sets": ["model", "frozen", "sets"],
        "Sampling": list(SamplingSettings.model_fields),
        "Grading": [*_starting_with("grader", "score"), "lower_is_better", "pass_at"],
        "Verdicts": ["tolerance", "patience", "role", "every", "budget", "silent_minutes"],
        "Engine": [name for name in EngineSettings.model_fields if name not in elsewhere],
        "Storage": ["data", "keep_gb", "rollout_text_share", "checkpoint_root", "receive_gb"],
        "Network and messages": ["listen", "metrics", *_starting_with("tls", "webhook"), "log_json"],
        "Columns of a frozen set": list(FrozenOptions.model_fields),
        "Model judge": list(JudgeOptions.model_fields),
        "Endpoint": endpoint,
        "Ray": _starting_with("ray"),
    }
    placed = {name for names in topics.values() for name in names}
    others = [name for name in Settings.model_fields if name not in placed]
    return topics | ({"Other settings": others} if others else {})


def _starting_with(*prefixes: str) -> list[str]:
    return [name for name in Settings.model_fields if name.startswith(prefixes)]


def add_settings_arguments(parser: argparse.ArgumentParser, listed: bool = False) -> None:
    """Unless the settings are `listed`, the help refers to `serve`'s, so that a command's own flags show."""
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="settings file (default: holdlight.toml, if it exists)"
    )
    if listed:
        for topic, names in settings_by_topic().items():
            add_flags(parser.add_argument_group(topic), Settings, names)
    else:
        add_flags(parser, Settings, hidden=True)
        also = "It also takes the settings of `holdlight serve`, such as --model, --frozen and --data."
        parser.epilog = f"{also} {parser.epilog or ''}".strip()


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
