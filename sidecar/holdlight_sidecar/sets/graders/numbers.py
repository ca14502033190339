"""Reading numbers: the value of one, and the number that a statement or a whole reply gives as its answer."""

import re
from fractions import Fraction

from holdlight_sidecar.sets.graders.final_answer import AND, APPROXIMATELY, OR, Statement, clauses
from holdlight_sidecar.sets.graders.notation import plain_digits, plain_text

SCALES = {"thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9}
SCALES |= {"trillion": 10**12, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_MOST_WORDS_WITH_A_BARE_NUMBER = 3
_MOST_ALTERNATIVES = 20

_DECIMAL = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(
    # A dash right after a word, a number or a bracket is a hyphen or a subtraction, not a sign.
    r"(?P<minus>(?<![A-Za-z0-9À-ԯ)\]}-])-[€£¥₹]?)?"
    r"(?:(?P<whole>\d+) (?:and )?(?=\d{1,2}/\d))?"
    rf"(?P<top>{_DECIMAL}(?:[eE][+-]?\d{{1,3}}(?!\d))?)(?:(?:/| / )(?P<bottom>{_DECIMAL}))?"
    r"(?:(?P<times> ?[x×*·] ?10)?\^(?:[{(] ?(?P<power>[+-]?\d{1,3}) ?[})]|(?P<bare_power>-?\d{1,3}(?!\d))))?"
    rf"(?: ?(?P<scale>(?i:{'|'.join(SCALES)}))(?:s|en)?(?![a-z]))?"
)
# A unit's exponent, a digit in a name such as CO2, a calculator's note and the minutes of a full hour.
_NOT_NUMBERS = re.compile(
    r"(?<=[a-zA-Z])\^(?:\{-?\d\}|-?\d)|(?<=[A-Zm])\d(?![\d.,]?\d)|<<[^<>\n]*>>|(?<=\d):00(?!\d)"
)
# What makes a number part of a larger expression, as 3 is in `2√3`, `3π` and `3x`.
_FUNCTION = r"(?:√|sqrt|\\[dt]?frac|\\binom|\\?\b(?:log|ln|sin|cos|tan)\b)"
_PART_BEFORE = re.compile(rf"(?:{_FUNCTION}[ {{(\[]*|(?:\^|\w_)[{{(]?|\}}\{{|± ?|[π}}]/|\d:)\Z")
_PART_AFTER = re.compile(rf" ?[×*/]? ?(?:{_FUNCTION}|π|pi\b)|\^|\}}\{{|[abeijknpqrxyz]\b|:\d|_\{{?\d")
_OPERATION = re.compile(r" ?[+×*/÷±] ?[\d(√π]| ?\+ ?\w| - [\d(√π]")
_UNIT = re.compile(rf" ?(?!{OR})(%|°|[A-Za-zÀ-ԯ]+|[^\W\d])")

_ASSIGNMENT = re.compile(r"(?<![\w+×*/^-])(?<![+×*/-] )[a-zA-Z](?:_\w)? ?= ?")
_BEFORE_AN_ANSWER = re.compile(
    rf"(?:{APPROXIMATELY}|[\W_]"
    r"|\b(?i:either|between|exactly|just|simply|therefore|thus|then"
    r"|also|indeed|still|equal to|de|rs|usd)\b)*+"
)
# What stands between two numbers that are both offered as the answer.
_ANOTHER = re.compile(
    rf"[^\d=]{{0,20}}?(?:{OR}|(?:might|could) also)"
    rf"(?:{OR}|{APPROXIMATELY}|\b(?i:it|is|could|might|may|be|even|else)\b|[ ,(€£])*+"
)
_IN_A_LIST = re.compile(rf"[%°]?(?: ?[^\W\d]++)?(?:[ ,;&~-]|{AND}|to )++")
_LIST_BEFORE = re.compile(r"(?:\d,? )(?:[\d.]+,? )(?:and )?\Z")
_BOUND = re.compile(r"[a-zA-Z]? ?(?:[<>≤≥≠]|\\[lgn]eq?\b)")
_RESULT = re.compile(r"\b(?:is|are|so|makes?|gives?|equals?|totals?|gets?|leaves?|costs?)\b(?=\D*\d)")
_ASIDE = re.compile(rf"(?<=[\w%°]) \((?!{OR})[^()]*\)")
_BOLD = re.compile(r"(?<=\S )\*\*([^*\n:]+)\*\*(?!:)")

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_WORDS |= {
    f"{tens}-{unit}": _WORDS[tens] + _WORDS[unit] for tens in _TENS.split() for unit in list(_WORDS)[1:10]
}


def value_of(text: str) -> Fraction | None:
    """The value of text that is one number and nothing else, as this module's other functions return it."""
    if not (found := _NUMBER.fullmatch(text.removesuffix("%"))):
        return None
    try:
        value = Fraction(found["top"]) / Fraction(found["bottom"] or 1) + int(found["whole"] or 0)
        if power := found["power"] or found["bare_power"]:
            if found["bottom"] and not found["times"]:
                value = Fraction(found["top"]) / Fraction(found["bottom"]) ** int(power)
            else:
                value = value * Fraction(10) ** int(power) if found["times"] else value ** int(power)
    except (ValueError, ZeroDivisionError):  # Thousands of digits, or 1/0.
        return None
    return value * SCALES.get((found["scale"] or "").lower(), 1) * (-1 if found["minus"] else 1)


def lone_number(text: str) -> str | None:
    r"""The number in `$1,000`, `x = 5` or `3/4 cup`; None for `2\sqrt{3}` or `3 or 4`."""
    if re.search(r"[(\[{]-?\d+,\d\d?[)\]]", text):  # A pair, and no decimal comma.
        return None
    text = _prepared(text)
    found = list(_NUMBER.finditer(text))
    if len(found) != 1 or re.search(r"[\\^√π<>≤≥!]", _NUMBER.sub("", text)):
        return None
    number = _as_written(found[0])
    return number if value_of(number) is not None else None


def stated_numbers(statement: Statement) -> list[str]:
    """The number that opens the statement or ends its sum, and any that it offers beside that one."""
    clause = _ASIDE.sub("", _prepared(next(clauses(statement.text))))
    words = re.findall(r"[^\W\d][^\W\d_]+(?:-[a-z]+)?", clause.lower())
    first = _NUMBER.search(clause)
    if not first and 1 <= len(words) <= 2 and words[0] in _WORDS:
        return [str(_WORDS[words[0]])]
    leads = first is not None and _BEFORE_AN_ANSWER.fullmatch(clause, 0, first.start()) is not None
    is_bare = leads and "=" not in clause and len(words) <= _MOST_WORDS_WITH_A_BARE_NUMBER
    if statement.may_be_working and not is_bare:
        return []
    if statement.kind == "mark" and _BOUND.match(clause):
        return [clause]
    if "=" in clause:
        clause = clause.rpartition("=")[2]
    elif statement.kind == "phrase":
        clause = clause if leads else ""
    elif not leads or _RESULT.search(clause):  # A sentence, such as "3 boxes make 18".
        return last_numbers(statement.text) or ([statement.text] if statement.kind == "mark" else [])
    found = list(_NUMBER.finditer(clause))
    if found and _OPERATION.match(clause, found[0].end()):
        return [clause]
    return [_as_written(one) for one in _with_alternatives(found, listed=True)]


def last_numbers(text: str) -> list[str]:
    """For text that states no answer: its last number, or the one in bold on that line, with alternatives."""
    for line in reversed(text.splitlines()):
        if not re.search(r"\d", line):
            continue
        bold = [part for part in _BOLD.findall(line) if re.search(r"\d", part)]
        line = _prepared(bold[0] if len(bold) == 1 and "=" not in line.rpartition("**")[2] else line)
        if found := [one for one in _NUMBER.finditer(line) if not line.endswith("not ", 0, one.start())]:
            listed = _LIST_BEFORE.search(line, max(0, found[-1].start() - 40), found[-1].start()) is not None
            return [_as_written(one) for one in reversed(_with_alternatives(found[::-1], listed=listed))]
    return []


def _prepared(text: str) -> str:
    return _ASSIGNMENT.sub("", plain_digits(_NOT_NUMBERS.sub("", plain_text(text))))


def _as_written(number: re.Match[str]) -> str:
    """The number, or the expression that it is a part of, which then has no value."""
    text, (start, end) = number.string, number.span()
    before, after = _PART_BEFORE.search(text, max(0, start - 12), start), _PART_AFTER.match(text, end)
    if before or after:
        return text[before.start() if before else start : after.end() if after else end]
    return number[0] + ("%" if re.match(r" ?(?:%|percent\b)", text[end : end + 9]) else "")


def _with_alternatives(found: list[re.Match[str]], *, listed: bool) -> list[re.Match[str]]:
    """The first of these numbers and the neighbours that are offered with it, after "or" or in a list."""
    offered = found[:1]
    for number in found[1:_MOST_ALTERNATIVES]:
        left, right = sorted((offered[-1], number), key=lambda one: one.start())
        gap = number.string[left.end() : right.start()]
        is_offered = (
            not _restates(left, right) if _ANOTHER.fullmatch(gap) else listed and _IN_A_LIST.fullmatch(gap)
        )
        if not is_offered:
            break
        offered.append(number)
    return offered


def _restates(left: re.Match[str], right: re.Match[str]) -> bool:
    """Whether "or" means "that is": `120 minutes or 2 hours`, `1/3 or about 0.33`, `2x = 6, or x = 3`."""
    text, units = left.string, (_unit(left), _unit(right))
    return bool(
        (units[0] != units[1] and (all(units) or "%" in units))
        or re.search(APPROXIMATELY, text[left.end() : right.start()])
        or (text.endswith(("=", "= "), 0, left.start()) and text.startswith(",", left.end()))
    )


def _unit(number: re.Match[str]) -> str:
    found = _UNIT.match(number.string, number.end())
    return found[1].removesuffix("s") if found else ""
