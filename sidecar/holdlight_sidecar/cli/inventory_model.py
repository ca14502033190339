"""The model, if any, with which `holdlight inventory` breaks prompts into rules."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.cli.source import locate
from holdlight_sidecar.config import PREFIX, read_config
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.serve_settings import ServeSettings
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.settings import load_settings

# How the sidecar samples its frozen set has no bearing on how a model should answer here.
_OWN_SETTINGS = {
    "frozen": "unused",
    "sets": {},
    "pass_at": [],
    "max_tokens": 1024,
    "temperature": 0,
    "top_p": 1,
    "samples": 1,
    "sampling_seed": 0,
    "fresh_seeds": False,
    "stop": [],
    "system_prompt": None,
    "chat_template": True,
}
_FIELDS = EngineSettings.model_fields | SamplingSettings.model_fields


@dataclass(frozen=True)
class Model:
    settings: EngineSettings
    sampling: SamplingSettings
    asked_for: bool


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sentences", action="store_true", help="use no model: sentences serve as rules")
    parser.add_argument("--config", type=Path, help="settings file (default: holdlight.toml, if it exists)")
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in _FIELDS.items()
        if name == "max_tokens" or name not in _OWN_SETTINGS
    }
    fields["model"] = (
        str,
        Field("", description="a model to break the prompts into rules: a name or a folder"),
    )
    add_flags(parser, create_model("EngineFlags", **fields))


def chosen_model(args: argparse.Namespace, in_log: bool) -> Model | None:
    """A sweep's endpoint is used unasked: it has seen the prompts, and needs no loading and no GPU."""
    flags = given(args, EngineSettings) | given(args, SamplingSettings)
    first = "--" + min(flags, default="").replace("_", "-")
    if args.sentences and flags:
        raise InputError(f"--sentences uses no model; leave out {first}")
    if args.sentences or not (flags or in_log):
        return None
    config, environment = read_config(args.config), dict(os.environ)

    def named(key: str) -> bool:
        return bool(flags.get(key) or environment.get(PREFIX + key.upper()) or config.get(key))

    if in_log and not args.connect and not named("model"):
        environment = _last_sidecar(locate(args)[0]) | environment
    if flags and not named("model"):
        raise InputError(f"{first} needs --model, to break the prompts into rules")
    if not (flags or (named("model") and named("endpoint"))):
        return None
    configure_logging(as_json=False)
    # An endpoint that was shut down after the sweep must not hold up an inventory that can do without it.
    patience = {} if flags else {"endpoint_retries": 1}
    settings = load_settings(_OWN_SETTINGS | patience | flags, environment, args.config)
    return Model(settings, settings.sampling, bool(flags))


def _last_sidecar(data: Path) -> dict[str, str]:
    """The engine's settings, as variables, with which `holdlight sweep` last started one on this folder."""
    settings = ServeSettings(data.resolve(), {}, {}, "").as_before().plain
    return {PREFIX + key.upper(): text for key, text in settings.items() if key in _FIELDS}
