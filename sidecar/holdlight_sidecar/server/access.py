"""Who may call. Training nodes are shared, so loopback alone is not enough."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from typing import Any

import grpc

from holdlight.channel import TOKEN_VARIABLES, Role, authorization, state_folder, token_file
from holdlight_sidecar.errors import InputError


class Access:
    """Tokens come from the environment, else from owner-only files made on the first start."""

    def __init__(self) -> None:
        self._headers = {role: _header(role) for role in TOKEN_VARIABLES}

    async def require(self, role: Role, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        """The operator may do all that a trainer may."""
        shown = str(dict(context.invocation_metadata() or ()).get("authorization", "")).encode()
        held = [name for name, header in self._headers.items() if hmac.compare_digest(shown, header)]
        if role not in held and "operator" not in held:
            code = grpc.StatusCode.PERMISSION_DENIED if held else grpc.StatusCode.UNAUTHENTICATED
            await context.abort(code, f"the {role}'s token is needed (set {TOKEN_VARIABLES[role]})")


def _header(role: Role) -> bytes:
    if not authorization(role):
        try:
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linked into place, so that two sidecars starting together agree on one whole token.
            with tempfile.NamedTemporaryFile("w", dir=state_folder()) as file, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=file, flush=True)
                os.link(file.name, token_file(role))
        except OSError as error:
            raise InputError(f"{token_file(role)}: {error.strerror}; set {TOKEN_VARIABLES[role]}") from None
    header = dict(authorization(role)).get("authorization", "")
    if not header.removeprefix("Bearer "):
        raise InputError(f"{token_file(role)}: empty or unreadable; delete it to have a new token made")
    return header.encode()
