"""Reaching a sidecar: address, token and transport."""

import ipaddress
import os
from pathlib import Path
from typing import Literal

import grpc

DEFAULT_ADDRESS = "127.0.0.1:7411"
MAX_MESSAGE_BYTES = 128 * 2**20
# A peer whose host has vanished closes nothing, so each side asks now and then, and gives up after a silence.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

Role = Literal["trainer", "operator"]
TOKEN_VARIABLES: dict[Role, str] = {"trainer": "HOLDLIGHT_TOKEN", "operator": "HOLDLIGHT_OPERATOR_TOKEN"}


def default_address() -> str:
    return os.environ.get("HOLDLIGHT_ADDRESS") or DEFAULT_ADDRESS


def state_folder() -> Path:
    """Where this user's tokens and undelivered events live."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "holdlight")


def token_file(role: Role) -> Path:
    return state_folder() / f"{role}.token"


def authorization(role: Role) -> tuple[tuple[str, str], ...]:
    """Call metadata. Read it for each call, since the sidecar may write the token after we start."""
    try:
        token = os.environ.get(TOKEN_VARIABLES[role]) or token_file(role).read_text()
    except OSError:
        return ()
    return (("authorization", f"Bearer {token.strip()}"),)


def split_address(address: str) -> tuple[str, int]:
    if "://" in address:
        bare = address.partition("://")[2].partition("/")[0].rpartition("@")[2]
        raise ValueError(
            f"the sidecar's address is HOST:PORT and not a URL, since it speaks gRPC: write {bare}"
        )
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"{address!r} is not an address: write it as HOST:PORT, like {DEFAULT_ADDRESS}")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_channel(address: str, *, local: bool = False) -> grpc.Channel:
    """Plain on loopback, TLS anywhere else: the token never crosses a network in the clear.

    HOLDLIGHT_CA_FILE asks for TLS on loopback too, except for a sidecar's `local` port, which has none.
    """
    options = [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A cluster's HTTP proxy does not lead to the sidecar.
        ("grpc.enable_http_proxy", 0),
        # A shared pool would hand a new channel the reconnection back-off of an old one.
        ("grpc.use_local_subchannel_pool", 1),
        *KEEPALIVE,
    ]
    authority = os.environ.get("HOLDLIGHT_CA_FILE")
    if is_loopback(address) and (local or not authority):
        return grpc.insecure_channel(address, options)
    roots = Path(authority).read_bytes() if authority else None
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), options)
