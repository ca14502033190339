"""Where requests go, and which key may go with them. Settings import this, so it is light."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from holdlight.channel import is_loopback
from holdlight_sidecar.errors import InputError

ENDPOINT_KEY = "HOLDLIGHT_ENDPOINT_KEY"
JUDGE_KEY = "HOLDLIGHT_JUDGE_KEY"
_OPENAI = ("https", "api.openai.com")
_OUR_FIELDS = {"model", "messages", "prompt", "n", "stream"}


def is_web_url(text: str) -> bool:
    """Whether the text is an http or https URL with a host, in ASCII with no spaces."""
    with suppress(ValueError):
        url = urlsplit(text)
        has_host = url.scheme in ("http", "https") and url.hostname and url.port != 0
        return bool(has_host and re.fullmatch("[!-~]+", text))
    return False


def _base_url(text: str | None) -> str | None:
    """The message never quotes it, since it may hold a key."""
    if not text:
        return None
    if is_web_url(text := text.strip()) and "@" not in (url := urlsplit(text)).netloc:
        path = re.sub("(/chat)?/completions$", "", url.path.rstrip("/"))
        return url._replace(path=path, fragment="").geturl()
    raise ValueError("write it as http://HOST:PORT/v1 or https://HOST/v1, with no spaces, user or key in it")


def _pairs(value: Any) -> Any:
    """KEY=VALUE flags as a table. A value that reads as JSON keeps its type."""
    if not isinstance(value, list):
        return value
    table = {}
    for pair in value:
        key, equals, text = str(pair).partition("=")
        if not equals:
            raise ValueError(f"{pair!r} is not KEY=VALUE")
        parsed: Any = text
        with suppress(ValueError):
            parsed = json.loads({"True": "true", "False": "false"}.get(text, text))
        table[key.replace("-", "_")] = parsed
    return table


def _not_ours(options: dict[str, Any]) -> dict[str, Any]:
    if ours := _OUR_FIELDS & options.keys():
        raise ValueError(f"Holdlight sets {min(ours)} itself; leave it out")
    return options


BaseUrl = Annotated[str | None, AfterValidator(_base_url)]
Options = Annotated[dict[str, Any], BeforeValidator(_pairs)]
RequestOptions = Annotated[Options, AfterValidator(_not_ours)]


@dataclass(frozen=True)
class Target:
    role: str
    """`endpoint` or `judge`: its name in messages, and the start of its flags."""
    url: str = field(repr=False)
    model: str
    key_variable: str
    concurrency: int
    rpm: float | None
    retries: int
    timeout: float
    options: Mapping[str, Any]
    plain_http_key: bool = False

    @property
    def shown(self) -> str:
        """Without the query, where some services take a key."""
        return self.url.partition("?")[0]

    @property
    def is_local(self) -> bool:
        return is_loopback(f"{urlsplit(self.url).hostname}:0")

    def route(self, path: str) -> str:
        base, mark, query = self.url.partition("?")
        return f"{base}/{path}{mark}{query}"

    def key(self) -> str:
        variable, url = self.key_variable, urlsplit(self.url)
        if not os.environ.get(variable) and (url.scheme, url.netloc.lower()) == _OPENAI:
            variable = "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not re.fullmatch("[!-~]*", key):
            raise InputError(f"{variable} has a space or a character that no key has; set it again")
        if key and not (self.url.startswith("https:") or self.is_local or self.plain_http_key):
            raise InputError(
                f"{variable} would cross the network to {self.shown} unencrypted;"
                " use https, or give --plain-http-key on a network that you trust"
            )
        return key
