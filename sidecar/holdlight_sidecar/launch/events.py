"""One of our own programs, whose JSON lines are events."""

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from holdlight_sidecar.process import Process

Event = dict[str, Any]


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
