"""Finding the final answer in a completion."""

import re
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash right after a word, a number or a bracket is a hyphen or a subtraction, not a sign.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)\]-])-[$€£]?)?(?P<top>(?:{_DIGITS})(?:[eE][+-]?\d{{1,3}}(?!\d))?)(?:/(?P<bottom>{_DIGITS}))?"
)
# `#### 18` is GSM8K's mark. With words in it and more lines below, or as `#### 2. Add`, it is a heading.
_HASHES = re.compile(
    r"(?<!#)####(?!#)[ \t]*+(?!\d+[.)][ \t]+\S|(?i:step) )(.++(?=\s*+\Z)|[^a-zA-Z\n]++$)", re.MULTILINE
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{(-?[\d.]+)\}\s*\{([\d.]+)\}")
_LATEX_NOISE = re.compile(r"\\[!,$%()\[\]]|\^\{?\\circ\}?")


def after_thinking(completion: str) -> str:
    """What follows the reasoning. Reasoning that was cut off gave no answer."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str) -> str | None:
    r"""The last answer marked with `####`, `\boxed{}` or `<answer>` tags."""
    marks = [(found.start(), found[1]) for found in _HASHES.finditer(text)][-1:]
    if (tag := text.rfind("<answer>")) >= 0:
        marks.append((tag, text[tag + len("<answer>") :].partition("</answer>")[0]))
    for box in list(_BOX.finditer(text))[-1:]:
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                marks.append((box.start(), text[box.end() : brace.start()]))
                break
    return max(marks)[1].strip() if marks else None


def without_latex(text: str) -> str:
    text = text.replace("−", "-").replace("{,}", ",")
    if "\\" not in text:
        return text
    return _LATEX_NOISE.sub("", _LATEX_FRACTION.sub(r"\1/\2", _LATEX_TEXT.sub(r" \1", text)))


def last_number(text: str) -> Fraction | None:
    found = list(_NUMBER.finditer(without_latex(text)))
    return _value(found[-1]) if found else None


def only_number(text: str) -> Fraction | None:
    r"""The number in `18`, `$1,000`, `x = 5` or `3/4 cup`; None for `2\sqrt{3}` or `3 or 4`."""
    text = re.sub(r"(?<=[a-z])\^\{?[23]\}?", "", without_latex(text).rpartition("=")[2])
    found = list(_NUMBER.finditer(text))
    return _value(found[0]) if len(found) == 1 and not re.search(r"[\\^√π]", text) else None


def _value(found: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(found["top"].replace(",", "")) / Fraction((found["bottom"] or "1").replace(",", ""))
    except (ValueError, ZeroDivisionError):  # Thousands of digits, or 1/0.
        return None
    return -value if found["minus"] else value
