"""The sidecar that a command needs: the one that is running, else one started for the command's duration."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from holdlight.channel import default_address
from holdlight_sidecar.config import DEFAULT_DATA, PREFIX
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.events import Event, reporting
from holdlight_sidecar.launch.serve_settings import ServeSettings
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.process import Process
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.source import LiveSource, Unreachable, open_source

HOLDLIGHT = [sys.executable, "-P", "-m", "holdlight_sidecar"]
RESTARTS = 3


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
