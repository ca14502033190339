"""The `math` grader. math-verify parses and compares; this hands it the whole answer and nothing else."""

import logging
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from holdlight_sidecar.sets.case import Case, Grade, Unscorable
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.graders.builtin import graded, scales_asked
from holdlight_sidecar.sets.graders.final_answer import (
    AND,
    APPROXIMATELY,
    OR,
    Statement,
    clauses,
    final_answer,
    statements,
    whole_reply,
)
from holdlight_sidecar.sets.graders.notation import (
    plain_characters,
    plain_text,
    without_layout,
    without_markdown,
)
from holdlight_sidecar.sets.graders.numbers import last_numbers, lone_number, stated_numbers, value_of

# The pool keeps the time, since math-verify's own alarm would score a slow comparison as wrong.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_WITH_UNITS = LatexExtractionConfig(boxed_match_priority=0)
_WITHOUT_UNITS = replace(
    _WITH_UNITS, normalization_config=replace(_WITH_UNITS.normalization_config, units=False)
)
_LONGEST_EXPRESSION = 1000
_TINY = 1e-3
_RELATIVE_ERROR = 1e-4

_COMMANDS = {"π": "pi", "∞": "infty", "±": "pm", "×": "times", "·": "cdot", "÷": "div", "≈": "approx"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "\N{UNION}": "cup", "∈": "in", "∅": "emptyset"}
_SYMBOLS = str.maketrans({symbol: f"\\{command} " for symbol, command in _COMMANDS.items()} | {"°": ""})
_JOINING_WORDS = rf"(?:(?:{OR}|{AND}) *)+"
# What people type that math-verify would misread, and the LaTeX for it.
_TYPED = {
    r"(?:√|\\?sqrt) ?(?:\(((?:[^()]|\([^()]*\))*)\)|([\d.]*\d|[a-z]\b)|\{([^{}]*)\})": r"\\sqrt{\1\2\3}",
    r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|sec|csc|log|ln)(?![a-zA-Z])(?!(?<=sec)$)": r"\\\1",
    r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)(?![\w.^])": r"(\1 \\times 10^{\2})",
    r"(?<![\d.^_])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"\\(?:mathbf|boldsymbol|bm|textbf|text)\s*\{([^a-zA-Z{}]*|[^{}\d]*\d[^{}]*)\}": r"\1",
    r"\\langle(.*?)\\rangle": r"(\1)",
    r"(?<=\d)\.(?=/)": "",
    rf",? ?(?:\\text\s*\{{[ ,]*{_JOINING_WORDS}\}}|{_JOINING_WORDS})": ", ",
    r"(?<![\w^\\])(?<!frac )(\d+) +(?=\d)": r"\1, ",  # It would add these up.
}
_TYPESET_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi))"
    r"(?:[ /]*\\(?:text|mathrm|mbox)\s*\{[^{}\d]*[a-zA-Z]{2}[^{}\d]*\}(?:\^\{?-?\d\}?)?)+$"
)
_ENDS_IN_VARIABLE = r"(?:(?<![a-zA-Z\\])[a-zA-Z]|[\d}](?![ckm]m|kg)[a-zA-Z]+)\s*(?:$|\\text)"
_UNIT_SYMBOL = re.compile(r"(?<=[\d}]) (?:[A-ZμΩ]|[mgshl]|[a-zμ][A-Z])[a-zA-Z/ ]{0,8}(?:\^\{?-?\d\}?)?$")
_OPTION = re.compile(r"(?:\\(?:text|math)\w*\s*\{)?\s*\(([A-E])\)(?:\s|\\ )*+\}?\s*+(?=[^}\s])")
_DELIMITED = r"(?:\$\$.+?\$\$|\$(?:\\.|[^$\\])+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])"
_LEADING_DELIMITED = re.compile(
    rf"(?:\w ?= ?)?{_DELIMITED}(?:(?:[ ,;(]|{OR}|{AND})+(?:\w ?= ?)?{_DELIMITED})*(?! ?[=+\-/^] ?[\d$])",
    re.DOTALL,
)
_FILLER = re.compile(
    rf"\A(?:{APPROXIMATELY}|(?:either|exactly|simply|just|therefore|thus|then|equal to)\b|[ ,:])*"
)
_VERB = re.compile(r" (?:is|are|must|can|has|have|gives|equals|means)\b")
# A word of prose, as against a command, a function or a product of variables.
_PROSE = re.compile(
    rf"(?<![^\s(])(?<![-+=/*^] )(?!{OR}|{AND}|(?:sqrt|sin|cos|tan|cot|sec|csc|log|exp|inf|infinity|mod)\b)"
    r"(?:[A-Za-z]{3,}|is|in|of|to|as|at|by|so|if|it|we|on|We|It|So|cm|km|kg|mm|ft)\b"
    r"(?! ?[-+=*^(] ?[\d\\])(?![^{}]*\})"
    r"|[Ѐ-ӿ\u3000-\ud7ff]"
)


@dataclass(frozen=True)
class Expected:
    """An expected answer is one that a case accepts, read as mathematics."""

    latex: str
    number: str | None
    """The same as a plain number, if it is one. Those are compared exactly, and without a parser."""

    @property
    def has_units(self) -> bool:
        """Whether letters at the end are a unit, which they are not in `3t` or `n is even`."""
        return not re.search(_ENDS_IN_VARIABLE, self.latex)

    def parsed(self) -> Any:
        """None if it is not mathematics. The parser would read `2.5 million` as 2.5 and `7 400` as 407."""
        is_spelled = self.number and re.search(r"[a-z]{4}(?<!frac)|\d, \d", self.latex)
        return _parsed(str(value_of(self.number or "")) if is_spelled else self.latex, self.has_units)


def math(case: Case, completion: str) -> Grade:
    expected = _expected(case.answer)
    if not expected:
        raise Unscorable("the case's answer cannot be read as mathematics")
    wants_number = all(one.number for one in expected)
    found = final_answer(
        completion, lambda statement: _stated(statement, expected), lambda text: _unstated(text, wants_number)
    )
    if not found:
        return graded(False, found)
    scales = scales_asked(case)
    for one in expected:
        if all(_equal(one, given, scales) for given in found):
            return graded(True, found)
        if not one.number and re.search(r",|\\pm", one.latex):
            # Each root or part may have a box of its own, anywhere in the reply.
            boxes = [box.text for box in statements(whole_reply(completion)) if box.kind == "mark"]
            for parts in (found, list(dict.fromkeys(boxes))):
                if len(parts) > 1 and _equal(one, ", ".join(parts), scales):
                    return graded(True, parts)
    return graded(False, found)


def warm_up() -> None:
    """Builds the parser, so that no completion's time limit pays for it."""
    math(Case("", "", "x + 1"), r"\boxed{1 + x}")


@lru_cache(maxsize=1 << 16)
def _expected(answer: str) -> list[Expected]:
    readable = []
    for text in map(plain_characters, accepted_answers(answer)):
        # In an answer, `2,5` is two numbers.
        one = Expected(_latex(text), None if re.search(r"\d,\d\d?(?!\d)", text) else _number(text))
        if one.number or one.parsed() is not None:
            readable.append(one)
    return readable


def _stated(statement: Statement, expected: list[Expected]) -> list[str]:
    """The formula that opens the statement, without the words after it."""
    text = without_markdown(statement.text).strip()
    if statement.kind == "mark" and not _PROSE.search(text) and not re.search(_DELIMITED, text):
        return [" ".join(text.split())]
    for clause in [text] if statement.kind == "mark" else clauses(text):
        if any(_same_text(one.latex, _latex(clause)) for one in expected):  # It may be in words.
            return [clause]
    text = _FILLER.sub("", text)
    clause = next(clauses(text))
    prose = _PROSE.search(clause)
    wants_number = all(one.number for one in expected)
    if wants_number and prose and not _is_typeset(clause):
        return stated_numbers(statement)
    if typeset := _LEADING_DELIMITED.match(text) or re.match(r"(?s)\\begin.*\\end\{\w+\}", text):
        formula = typeset[0]
    else:
        formula = clause[: prose.start()].rstrip(" ,(") if prose else clause
    opens_sentence = _VERB.match(text, len(formula)) or (prose and formula in ("A", "I", "a"))
    if re.search(r"\w", formula) and not opens_sentence:
        is_working = statement.may_be_working and wants_number and re.search(r"\d.*=", formula)
        return [] if is_working else [" ".join(formula.split())]
    if statement.kind == "phrase" or statement.may_be_working:
        return []
    return _unstated(text, wants_number) or [clause]


def _unstated(text: str, wants_number: bool) -> list[str]:
    text = text[-4 * _LONGEST_EXPRESSION :]
    last_line = next((line for line in reversed(text.splitlines()) if re.search(r"[\d$\\]", line)), "")
    if wants_number and not _is_typeset(last_line):
        return last_numbers(text)
    if "\n" not in text and not _PROSE.search(text):
        return [text] if text else []
    # Beside the value that it finds, math-verify gives the text of the first thing that it tried.
    found = parse(text, [_WITH_UNITS, ExprExtractionConfig()], parsing_timeout=None)
    if len(found) == 2 and _parsed(_latex(found[1]), True) is None:
        return [sympy.latex(found[0])]
    return [one for one in found if isinstance(one, str)]


def _is_typeset(text: str) -> bool:
    return re.search(rf"\\(?![$%])|{_DELIMITED}", text) is not None


def _equal(expected: Expected, given: str, scales: list[int]) -> bool:
    given = re.sub(r"\A(?:\\approx|\\sim|[≈~=])\s*", "", given)
    # Either part of `\textbf{(C)}\ 15` may be the answer.
    if (option := _OPTION.match(given)) and not re.search(rf"\b[A-E]\b|{OR}", rest := given[option.end() :]):
        return _equal(expected, option[1], scales) or _equal(expected, rest, scales)
    if expected.number and (number := _number(given) or _number(_UNIT_SYMBOL.sub("", plain_text(given)))):
        return any(_same_number(expected.number, number, scale) for scale in scales)
    latex = _latex(given)
    if _same_text(expected.latex, latex):
        return True
    bases = [re.fullmatch(r"\w+_\{?(\d+)\}?", text) for text in (expected.latex, latex)]
    if (
        len(latex) > max(_LONGEST_EXPRESSION, 2 * len(expected.latex))
        or len({base[1] for base in bases if base}) > 1
    ):
        return False
    gold, value = expected.parsed(), _parsed(latex, expected.has_units)
    if gold is None or value is None:
        return False
    try:
        return _equivalent(gold, value, is_list="{" not in latex[:2])
    except (ArithmeticError, TypeError, ValueError, NotImplementedError, RecursionError, AttributeError):
        return False  # Were it unscorable, nonsense would be left out of the score instead of lowering it.


def _equivalent(gold: Any, value: Any, *, is_list: bool) -> bool:
    values = [value]
    if isinstance(value, sympy.FiniteSet) and is_list:
        if not isinstance(gold, sympy.Set | sympy.Tuple):
            values = list(value.args)  # "1/2 or 0.5" is one answer.
        elif isinstance(gold, sympy.Union) and all(
            isinstance(one, sympy.Rel | sympy.And) for one in value.args
        ):
            values = [sympy.Union(*(one.as_set() for one in value.args))]  # x < 1 or x > 3
    return all(
        verify(gold, one, allow_set_relation_comp=True, timeout_seconds=None)
        and not _differ_when_tiny(gold, one)
        for one in values
    )


def _number(text: str) -> str | None:
    """The plain number that the text is, apart from a unit in words."""
    bare = plain_text(text)
    unit = _PROSE.search(bare)
    digits = bare[: unit.start()] if unit else bare
    is_plain = re.fullmatch(
        r"[-€£¥₹]*[\d.][\d.,/ ']*(?:[eE][+-]?\d+| ?[x×*] ?10\^\S+)? ?(?:%|°[CF]?)? ?", digits
    )
    return lone_number(text) if is_plain else None


def _same_number(expected: str, given: str, scale: int) -> bool:
    a, b = (value_of(text) or Fraction(0) for text in (expected, given))
    pairs = [(a * scale, b)]
    if expected.endswith("%") != given.endswith("%"):  # 25% is both 25 and 0.25.
        pairs.append((a / 100, b) if expected.endswith("%") else (a, b / 100))
    # A decimal need only be right to six places, as in math-verify.
    rounding = Fraction(1, 2_000_000) if "." in expected + given else 0
    return any(abs(a - b) <= min(rounding, abs(a) * Fraction(_RELATIVE_ERROR)) for a, b in pairs)


def _latex(text: str) -> str:
    text = without_layout(text).strip().rstrip(".。").strip().translate(_SYMBOLS)
    text = _TYPESET_UNIT.sub("", text)
    for typed, latex in _TYPED.items():
        text = re.sub(typed, latex, text)
    return text.strip(" ,")


def _same_text(a: str, b: str) -> bool:
    """Words are the same in any letter case, and symbols only in their own."""

    def folded(latex: str) -> str:
        text = re.sub(r"[A-Za-z]{2,}", lambda word: word[0].lower(), plain_text(latex))
        return re.sub(r"(?<!\d) | (?!\d)", "", text)  # `2 1/2` is not `21/2`.

    return folded(a) == folded(b)


@lru_cache(maxsize=1 << 12)
def _parsed(latex: str, units: bool) -> Any:
    """None unless all of it parses. Left to itself, math-verify falls back on a number inside it."""
    config = [_WITH_UNITS if units else _WITHOUT_UNITS]
    found = parse(f"$\\boxed{{{latex}}}$", config, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _differ_when_tiny(gold: Any, value: Any) -> bool:
    """math-verify compares to a fixed number of decimal places, so all tiny numbers are equal there."""
    sizes = [_sizes(gold), _sizes(value)]
    return len(sizes[0]) == len(sizes[1]) and any(
        min(a, b) < _TINY and abs(a - b) > _RELATIVE_ERROR * max(a, b) for a, b in zip(*sizes, strict=True)
    )


def _sizes(value: Any) -> list[Any]:
    """The size of each element, ascending, with 1 for each variable."""
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        return _sizes(value.rhs)
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase | sympy.Interval):
        elements = value.args[:2] if isinstance(value, sympy.Interval) else value
        return sorted(size for element in elements for size in _sizes(element))
    if not isinstance(value, sympy.Expr):
        return []
    number = value.doit().evalf(30, subs=dict.fromkeys(value.free_symbols, sympy.EulerGamma))
    # Terms that cancel leave a number with no significant digits, which is not comparable.
    return [abs(number)] if number.is_comparable and number.is_finite else []
