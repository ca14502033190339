"""Settings on their way to a `holdlight serve` process, and remembered for the next one on its folder."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr

from holdlight.channel import state_folder
from holdlight_sidecar.config import PREFIX
from holdlight_sidecar.settings import Settings

_SETS = {"frozen", "sets"}


@dataclass(frozen=True)
class ServeSettings:
    data: Path
    plain: dict[str, str]
    secret: dict[str, str]
    working_folder: str
    """Where relative paths and the grader's module are looked for."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = {name: getattr(settings, name) for name in settings.model_fields_set - {"data"}}
        if settings.sets:
            given["sets"] = settings.model_dump(include={"sets"})["sets"]
        return cls(
            data=settings.data.expanduser().resolve(),
            plain={k: _as_text(v) for k, v in given.items() if not isinstance(v, SecretStr | None)},
            secret={k: v.get_secret_value() for k, v in given.items() if isinstance(v, SecretStr)},
            working_folder=os.getcwd(),
        )

    def variables(self) -> dict[str, str]:
        """Not flags, which `ps` would show. The usual ports are left to a sidecar that the user starts."""
        values = (
            {"listen": "127.0.0.1:0", "metrics": "off", "data": str(self.data)} | self.plain | self.secret
        )
        return {PREFIX + name.upper(): value for name, value in values.items()}

    def remember(self) -> None:
        with suppress(OSError):
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.write_text(json.dumps([self.plain, self.working_folder]))

    def as_before(self) -> "ServeSettings":
        """With no frozen set, completed from the last sidecar that a command started on this folder."""
        if self.plain.keys() & _SETS:
            return self
        with suppress(OSError, ValueError):
            plain, working_folder = json.loads(self._file.read_text())
            if plain.keys() & _SETS and os.path.isdir(working_folder):
                return ServeSettings(self.data, plain | self.plain, self.secret, working_folder)
        return self

    @property
    def _file(self) -> Path:
        """Not in the data folder: a grader is code, and that folder may have come from someone else."""
        return state_folder() / "settings" / f"{hashlib.sha256(bytes(self.data)).hexdigest()[:32]}.json"


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, list | dict | bool) else str(value)
