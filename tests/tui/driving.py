"""Driving the TUI with Textual's pilot."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import wraps

from textual.pilot import Pilot

from holdlight_sidecar.tui.app import Watch


def driven(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@dataclass
class User:
    app: Watch
    pilot: Pilot

    @property
    def screen(self):
        return "".join(strip.text.rstrip() + "\n" for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out on:\n{self.screen}"
            await asyncio.sleep(0.02)

    async def sees(self, *texts, without=()):
        def shown():
            screen = self.screen
            return all(text in screen for text in texts) and not any(text in screen for text in without)

        await self.until(shown)


@asynccontextmanager
async def watching(data, size=(80, 24), **options):
    app = Watch(data, **options)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield User(app, pilot)
