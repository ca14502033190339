"""The demo's transcript tells what its two processes do, and ends with why the run fell."""

import shlex
import threading
import time
from pathlib import Path
from typing import Any

from rich.text import Text

from holdlight_sidecar.cli.output import console
from holdlight_sidecar.cli.why import print_why
from holdlight_sidecar.source import open_source
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.why import why

BAR_WIDTH = 24
_STYLES = {"clear": "green", "unresolved": "yellow", "hold": "bold red"}
_TASKS = {
    False: "GRPO on sums, with a reward that pays more for being brief than for being right.",
    True: "GRPO on sums, with a reward that pays for right answers only.",
}


class Transcript:
    """Prints each event as a line. While paused, it keeps the lines for later."""

    def __init__(self, healthy: bool, data: Path) -> None:
        self._data = data
        self._began = time.monotonic()
        self._run_id = ""
        self._stopped_at: int | None = None
        self._unshown: list[Text] | None = None
        self._printing = threading.Lock()
        self._say("demo", _TASKS[healthy])

    def pause(self) -> None:
        self._unshown = []

    def resume(self) -> None:
        with self._printing:
            for line in self._unshown or ():
                console.print(line)
            self._unshown = None

    def show(self, source: str, event: dict[str, Any]) -> None:
        match source, name := event["event"]:
            case "trainer", "start":
                self._run_id = event["run_id"]
                self._say(source, f"training for up to {event['steps']} steps on {event['device']}")
            case "trainer", "step":
                reward = event["reward"]
                self._say(
                    source,
                    f"step {event['step']:>2}  reward {reward:5.2f}  {'▇' * round(reward * BAR_WIDTH)}",
                )
            case "trainer", "stopped":
                self._stopped_at = event["step"]
                good = event["last_good_step"]
                self._say(source, f"told to stop at step {event['step']}; last good checkpoint: step {good}")
            case "trainer", "no_verdict":
                self._say(source, f"no verdict on step {event['step']}: {event['reason']}")
            case "sidecar", "clear" | "unresolved" | "hold":
                self._say(
                    source, f"step {event['step']:>2}  {name.upper()}  {event['summary']}", _STYLES[name]
                )
            case "sidecar", "warning" if "summary" in event:
                self._say(source, f"step {event['step']:>2}  WARNING  {event['summary']}", "yellow")
            case "sidecar", "read started":
                self._say(
                    source,
                    f"reading {'the starting model' if 'step' not in event else 'the checkpoint'}",
                    "dim",
                )
            case "sidecar", _ if name not in ("reading", "run started", "run ended", "exited"):
                details = (
                    f"{key}={value}"
                    for key, value in event.items()
                    if key not in ("event", "level", "timestamp")
                )
                self._say(source, " ".join([name, *details]), "dim")

    def conclude(self) -> None:
        """From the log, now that both processes have gone."""
        with open_source(self._data) as source:
            verdict = next(run for run in source.status().runs if run.id == self._run_id).verdict
            sql = "SELECT step, score FROM verdicts WHERE run_id = ? AND read_id > 0 ORDER BY seq"
            reads = source.query(sql, [self._run_id]).to_pylist()
            found = why(source, self._run_id, source.checkpoints())
        console.print()
        self._say(
            "demo", "Frozen score by step:  " + "  ".join(f"{r['step']}: {r['score']:.2f}" for r in reads)
        )
        if self._stopped_at is None:
            self._say(
                "demo",
                f"The run finished and was never stopped. Its gain is {verdict.gain.replace('_', ' ')}.",
            )
        else:
            good = verdict.last_good
            kept = f"step {good.step}, kept in {good.path}" if good.path else "the starting model"
            self._say(
                "demo",
                f"The trainer was stopped at step {self._stopped_at}. Last good checkpoint: {kept}",
            )
            console.print()
            print_why(found, most=2)
            console.print()
        self._say("demo", f"To look closer: holdlight watch --data {shlex.quote(str(self._data))}")

    def _say(self, source: str, text: str, style: str = "") -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        line = Text.assemble((f"{minutes}:{seconds:02} {source:8}", "dim"), (printable(text), style))
        with self._printing:
            if self._unshown is None:
                console.print(line)
            else:
                self._unshown.append(line)
