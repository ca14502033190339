"""Progress as events: JSON lines on stdout for a program, or readable lines on stderr."""

import sys
from collections.abc import Callable

import structlog
from structlog.typing import EventDict, Processor

Log = Callable[..., object]
"""Called as `log("step", step=3, reward=0.5)`."""


def event_log(as_json: bool) -> Log:
    processors: list[Processor]
    if as_json:
        processors = [structlog.processors.JSONRenderer(default=str)]
    else:
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), pad_event_to=10, repr_native_str=True, sort_keys=False
        )
        processors = [lambda _logger, _level, event: _brief(event), console]
    printer = structlog.WriteLogger(sys.stdout if as_json else sys.stderr)
    log: Log = structlog.wrap_logger(printer, processors=processors).info
    return log


def _brief(event: EventDict) -> EventDict:
    shown = {key: _brief(value) if isinstance(value, dict) else value for key, value in event.items()}
    return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in shown.items() if v is not None}
