"""The sidecar that a command needs: the one that is running, else one started for the command's duration."""

import hashlib
import json
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr

from holdlight.channel import default_address, state_folder
from holdlight_sidecar.config import DEFAULT_DATA, PREFIX
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.process import Process
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.source import LiveSource, Unreachable, open_source

Event = dict[str, Any]
_SETS = {"frozen", "sets"}
HOLDLIGHT = [sys.executable, "-P", "-m", "holdlight_sidecar"]
RESTARTS = 3


def reporting(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_event: Callable[[Event], object],
    folder: str | None = None,
) -> Process:
    """The last event is "exited", with the `code` and the end of the `output` that was not events."""
    other: deque[str] = deque(maxlen=20)

    def sort(line: str) -> None:
        try:
            # A progress bar can leave the line unfinished before the JSON starts.
            event = json.loads(line[line.index('{"') :])
        except ValueError:
            event = {}
        if "event" in event:
            on_event(event)
        else:
            other.append(line)

    process = Process(command, environment, sort, folder)
    process.exited.add_done_callback(
        lambda exited: on_event({"event": "exited", "code": exited.result(), "output": "".join(other)})
    )
    return process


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


class OwnSidecar:
    """`holdlight serve` in a process of its own. Its messages are also kept in `sidecar.jsonl`."""

    def __init__(self, settings: ServeSettings, on_event: Callable[[Event], object] = lambda _: None) -> None:
        self._settings, self._on_event = settings, on_event
        self._variables = settings.variables()
        self._ready_event = "engine ready" if "model" in settings.plain else "listening"
        self._process: Process | None = None
        self._settled = threading.Event()
        self._has_listened = False
        self._failure = ""
        self._restarts = 0

    def start(self) -> None:
        """Returns at once."""
        self._failure = ""
        command = [*HOLDLIGHT, "serve", "--log-json", f"--config={os.devnull}"]
        environment = os.environ | self._variables
        self._process = reporting(command, environment, self._hear, self._settings.working_folder)

    def wait_until_ready(self) -> None:
        """Until its engine is up, so that nothing costly starts beside a sidecar that cannot read."""
        self._settled.wait()
        if self._failure:
            raise InputError(self._failure)
        self._settings.remember()

    def revive(self) -> str:
        """Starts it again if it has died, a few times. Returns why it is down for good, if it is."""
        if self._failure and self._restarts < RESTARTS:
            self._restarts += 1
            self.start()
            return ""
        return self._failure

    def stop(self) -> None:
        if self._process:
            self._process.end()

    def _hear(self, event: Event) -> None:
        if event["event"] == "listening":
            # Trainers know this address, so a restart keeps it.
            self._variables[f"{PREFIX}LISTEN"], self._has_listened = event["grpc"], True
        # Until then the folder may not exist, or may be another sidecar's.
        if self._has_listened:
            with suppress(OSError), open(self._settings.data / "sidecar.jsonl", "a", opener=private) as file:
                print(json.dumps(event), file=file)
        if event["event"] == "exited":
            said = event["output"].strip()
            _, refused, reason = said.rpartition("holdlight: ")
            died = f"the sidecar exited with status {event['code']}\n{said}".strip()
            self._failure = reason if refused and event["code"] == 2 else died
        if event["event"] in (self._ready_event, "exited"):
            self._settled.set()
        self._on_event(event)


@dataclass(frozen=True)
class Reached:
    source: LiveSource
    """Its `address` is the one for trainers."""
    folder: DataFolder | None
    """None for a sidecar known only by its address."""
    own: OwnSidecar | None
    """None for one that was running already."""


@contextmanager
def reach_sidecar(
    settings: Settings,
    address: str | None = None,
    on_event: Callable[[Event], object] = lambda _: None,
    *,
    as_before: bool = False,
) -> Iterator[Reached]:
    """The sidecar at `address`, else the one writing `settings.data`, else a new one with these settings.

    With no settings and no data folder, the one that a client would find comes before a new one. `as_before`
    gives a new one that has no frozen set the settings of the last that was started here on this folder.
    """
    folder = DataFolder(settings.data.expanduser())
    if not (address or settings.model_fields_set or folder.path.exists()) and _answers(default_address()):
        address = default_address()
    with ExitStack() as stack:
        own = None
        if not address and folder.live_address() is None:
            wanted = ServeSettings.of(settings)
            if as_before and (completed := wanted.as_before()) != wanted:
                wanted = completed
                shown = {name: wanted.plain[name] for name in ("model", "frozen") if name in wanted.plain}
                on_event(
                    {"event": "taking the settings last used on this folder", "level": "warning"} | shown
                )
            own = OwnSidecar(wanted, on_event)
            stack.callback(own.stop)
            own.start()
            own.wait_until_ready()
        source = stack.enter_context(open_source(folder.path, address))
        if not isinstance(source, LiveSource):
            raise InputError(f"{folder.path}: its sidecar has just stopped; try again")
        model = source.status().model
        if settings.model and not own and settings.model != model:
            raise InputError(
                f"--model {settings.model}: the sidecar at {source.address} reads {model or 'no model'};"
                " stop that one, or give another --data folder"
            )
        yield Reached(source, None if address else folder, own)


def private(path: str, flags: int) -> int:
    """An opener for a file that only its owner may read."""
    return os.open(path, flags, 0o600)


def _answers(address: str) -> bool:
    try:
        with open_source(DEFAULT_DATA, address) as source:
            source.status()
    except Unreachable:
        return False
    return True
