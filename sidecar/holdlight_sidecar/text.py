"""Making users' text safe to show."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Spell out control codes, so that model output cannot move the cursor or reorder a line."""
    return text.translate(_ESCAPES)
