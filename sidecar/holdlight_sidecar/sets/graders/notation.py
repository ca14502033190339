"""The many ways of writing one thing, reduced to one: other scripts, Markdown, LaTeX and digit grouping."""

import re
import unicodedata

_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_PUNCTUATION = str.maketrans(
    {"\N{FULLWIDTH COMMA}": ", ", "\N{FRACTION SLASH}": "/", "\N{ZERO WIDTH SPACE}": ""}
    | {"\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ","}
    | dict.fromkeys("−–\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}’", "'")
    | dict.fromkeys("“”„«»「」", '"')
)

_MARKDOWN = re.compile(r"\*\*|__|`")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|underline|boxed)"
    r"\s*\{((?:[^{}]|\{[^{}]*\})*+)\}"
)
_SPACING = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad\b|displaystyle\b|rm\b|bf\b)|(?<=[\d{])~")
_NO_SPACE = re.compile(r"(?<!\\)\\!\s*|(?<=\d)\\,(?=\d{3}(?!\d))|\\(?:left|right)(?![a-zA-Z])\.?")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_OPERAND = r"\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))"
_FRACTION = re.compile(rf"(\d ?)?\\[dtc]?frac{_OPERAND}{_OPERAND}")
_SYMBOLS = {"%": "%", "times": "×", "cdot": "×", "approx": "≈", "pm": "±", "pi": "π", "sqrt": "√"}
_DEGREES = re.compile(r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree\b")

_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:[ ']\d{3})+(?![\d/])")
_SEPARATED_DIGITS = re.compile(r"(?<!\d)\d+(?:[.,]\d+)+")
_COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{2})*(?:,\d{3})+(?:\.\d+)?")
POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")


def plain_characters(text: str) -> str:
    """With ASCII digits and punctuation. `x²` becomes `x^{2}` and `2½` becomes `2 1/2`."""
    if text.isascii():
        return text
    text = _SUPERSCRIPTS.sub(lambda raised: f"^{{{raised[0]}}}", _VULGAR_FRACTION.sub(" ", text))
    text = unicodedata.normalize("NFKC", text.translate(_PUNCTUATION)).translate(_PUNCTUATION)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def without_markdown(text: str) -> str:
    """Without bold and code marks. The asterisks of `x**2` are a power."""
    return _MARKDOWN.sub("", re.sub(r"(?<=[a-z\d)])\*\*(?=\d)", "^", text))


def without_layout(latex: str) -> str:
    """Without the delimiters, spacing and degree signs, which do not change what LaTeX means."""
    latex = _NO_SPACE.sub("", latex).replace("{,}", ",")
    return _DEGREES.sub("°", _DELIMITER.sub("", _SPACING.sub(" ", latex)))


def plain_text(text: str) -> str:
    r"""As it reads when it is typeset: `$2\frac{1}{2}\text{ cups}$` is `2 1/2 cups`."""
    text = without_layout(without_markdown(text))
    if "\\" in text:
        text = re.sub(r"(?<=\d)(?=\\(?:text|mathrm|mbox))", " ", text)
        text = _STYLED.sub(r"\1", _STYLED.sub(r"\1", text))  # One style may hold another.
        text = _FRACTION.sub(_fraction, text)
        text = re.sub(r"\\(%|[a-zA-Z]+)", lambda command: _SYMBOLS.get(command[1], command[0]), text)
    return re.sub(r"[ \t]+", " ", text).strip()


def plain_digits(text: str) -> str:
    """With no thousands separators, and points for decimal commas. `1,200` is 1200 and `1.200` is 1.2."""
    text = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    return _SEPARATED_DIGITS.sub(lambda number: _plain_number(number[0]), text)


def _fraction(found: re.Match[str]) -> str:
    whole = f"{found[1][0]} " if found[1] else ""
    return f"{whole}{found[2] or found[3]}/{found[4] or found[5]}"


def _plain_number(digits: str) -> str:
    if _COMMA_THOUSANDS.fullmatch(digits):
        return digits.replace(",", "")
    if re.fullmatch(r"\d+\.\d+", digits):
        return digits
    if POINT_THOUSANDS.fullmatch(digits) or re.fullmatch(r"\d+,\d+", digits):
        return digits.replace(".", "").replace(",", ".")
    return digits.replace(",", ", ")  # A list.
