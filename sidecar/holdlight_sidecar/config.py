"""Finding settings in `holdlight.toml` and `HOLDLIGHT_*` variables. `settings` checks them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError

CONFIG_FILE = Path("holdlight.toml")
DEFAULT_DATA = Path("holdlight-data")
PREFIX = "HOLDLIGHT_"


def read_config(file: Path | None = None) -> dict[str, Any]:
    """The default file may be absent; a named one may not."""
    if file is None and not CONFIG_FILE.exists():
        return {}
    file = file or CONFIG_FILE
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file}: not TOML in UTF-8: {error}") from None
    return plain_keys(values)


def plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """A setting may be spelt with capitals, or with hyphens as its flag is."""
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def data_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get(f"{PREFIX}DATA") or str(read_config().get("data", DEFAULT_DATA)))
