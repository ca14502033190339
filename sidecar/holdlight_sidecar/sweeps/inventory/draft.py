"""The fourth prompt: the starting one, and the rules that the winners share."""

import re

from holdlight_sidecar.sweeps.inventory.model import Inventory

# A winner's numbering means nothing among other rules.
_STEP = re.compile(r"^(?:step|rule) \d+[:.]\s*", re.IGNORECASE)


def draft(inventory: Inventory, baseline: str | None) -> str:
    """The rules come in the order that the winners give them."""
    rules = sorted(inventory.convergent, key=lambda rule: rule.place)
    listed = "".join(f"- {_STEP.sub('', rule.text)}\n" for rule in rules)
    return f"{baseline.rstrip()}\n\n{listed}" if baseline and baseline.strip() else listed
