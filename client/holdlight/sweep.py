"""A run as one seed of a sweep."""

import hashlib
import os
from collections.abc import Iterable
from itertools import groupby

from holdlight.channel import DEFAULT_ADDRESS, default_address

SEED_VARIABLE, SWEEP_VARIABLE = "HOLDLIGHT_SEED", "HOLDLIGHT_SWEEP"


def place_in_sweep(seed: int | None, sweep: str | None) -> tuple[int | None, str | None]:
    """The arguments, completed from the variables that `holdlight sweep` sets."""
    set_seed, set_sweep = os.environ.get(SEED_VARIABLE), os.environ.get(SWEEP_VARIABLE)
    try:
        wanted = int(set_seed) if set_seed else seed
    except ValueError:
        raise ValueError(f"{SEED_VARIABLE} must be a whole number, not {set_seed!r}") from None
    if seed not in (None, wanted):
        raise ValueError(
            f"seed={seed} conflicts with {SEED_VARIABLE}={wanted}; give the trainer the sweep's seed,"
            " with {seed} in its command"
        )
    if sweep and set_sweep and sweep != set_sweep:
        raise ValueError(f"sweep={sweep!r} conflicts with {SWEEP_VARIABLE}={set_sweep}; leave out sweep=")
    return wanted, set_sweep or sweep


def sidecar_address(address: str | None) -> str:
    """A sweep's sidecar takes a free port, so a script that spells out the default would train unseen."""
    usual = address in (DEFAULT_ADDRESS, DEFAULT_ADDRESS.replace("127.0.0.1", "localhost"))
    return address if address and not (usual and os.environ.get(SWEEP_VARIABLE)) else default_address()


def fingerprint(texts: Iterable[str]) -> int:
    """A sum, so that it does not depend on order or on how ranks split the texts."""
    total = 0
    for text, repeats in groupby(texts):
        digest = hashlib.sha256(text.encode(errors="replace")).digest()
        total += int.from_bytes(digest[:8]) * len([*repeats])
    return total % 2**64
