"""Reading which option of a multiple-choice question a statement or a whole reply chooses."""

import re
from string import ascii_uppercase

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.graders.final_answer import AND, OR, Statement, clauses
from holdlight_sidecar.sets.graders.notation import plain_characters, plain_text

_ENDS_READ = 4000
"""Of a long reply that states no answer, this many characters at each end are searched for one."""

_CALLED = r"(?i:option|choice|letter|opci[oó]n|opção|вариант|选项)"
_ENDS = r"(?![A-Za-z0-9À-ԯ]|'[a-z])"
_LETTER = re.compile(
    rf"(?:[\W_]|(?i:the|la|either|both|therefore|thus|probably|likely|most|clearly|definitely)\b"
    rf"|{_CALLED})*+"
    rf"(?:(?P<letter>[A-Z]){_ENDS}|(?P<lower>[a-z])(?=[)\]]|\W*$|\. ))[)\]}}]*",
    re.MULTILINE,
)
# "A dog" and "I think" are words, "B is wrong" turns B down, and "E = hv" and "P(x)" are formulae.
_NO_CHOICE = re.compile(
    r"(?<=[AI]) (?!(?:because|since|as|or|and|is|seems|here|for|in|with|due|based|which)\b)[a-z]"
    r"| (?:is|seems|would be) (?!(?:\w+ly )?(?:the )?(?:most )?(?:correct|right|best|answer|true))"
    r"| ?=|\(|\.[A-Za-z]\."
)
_ANOTHER = re.compile(
    rf"(?:[ .,;/|+&(]|{AND})*+(?:{OR}[ ,]*)+|(?P<listed>(?:[ ,;/|+&]|{AND})+|(?=\())|(?P<below>[. ]*\n)"
)
_LISTED = re.compile(r"^\W{0,3}([A-Z])[.)] +(.*)", re.MULTILINE)
_CALLED_RIGHT = re.compile(
    r"(?<![\w(])\(?([A-Z])\)? (?:is|seems) (?:\w+ly )?(?:the )?(?:most )?(?:correct|right|best|answer)\b"
)
_CONCLUSION = re.compile(
    r"\b(?i:choose|pick|select|go with"
    # Not "thus F increases".
    r"|(?:therefore|thus|so|hence),?(?: it is| it's)?(?! \w (?!is |or |and )[a-z]))"
    rf" ((?:{_CALLED} )?\(?[A-Z]\b.*)"
)
_CUT_OFF = re.compile(r"[.\n].*[a-z,]\Z")
_MENTIONED = re.compile(
    rf"(?:{_CALLED} ?\(?([A-Z]){_ENDS}|(?<![A-Za-z0-9}}])\(([A-Z])\)|\*\*([A-Z])(?:[.)]|\*\*)"
    r"|(?:\bis |'s |选)([A-Z])\W*\Z)"
    r"(?!\)? is (?:wrong|incorrect|not|false))"
)


class LetterReader:
    """A letter reader knows one case's options, so that an option's text stands for its letter."""

    def __init__(self, case: Case) -> None:
        choices = case.extra.get("choices")
        given = dict(zip(ascii_uppercase, choices, strict=False)) if isinstance(choices, list) else {}
        self._letters = "".join(given) or ascii_uppercase
        self._options = {
            letter: _folded(plain_characters(str(text)))
            for letter, text in (given or _options_asked(case)).items()
        }

    def stated(self, statement: Statement) -> list[str]:
        text = plain_text(statement.text)
        if len(first_line := text.partition("\n")[0].strip(" .()")) > 1 and (named := self.named(first_line)):
            return named
        if re.fullmatch(r"[A-J]{2,}|[A-Z](?:\W+[A-Z])+", first_line):
            return re.findall("[A-Z]", first_line)
        if statement.may_be_working and len(_LISTED.findall(text)) > 1 and _LISTED.match(text):
            return self.unstated(statement.text) or self._leading(text)[0]
        if letters := self._leading(text)[0]:
            return letters
        clause = next(clauses(text))
        return self.named(clause) or ([] if statement.may_be_working else _mentioned(clause))

    def unstated(self, reply: str) -> list[str]:
        """The letter that stands alone, or that the reply concludes with, calls right or singles out."""
        text = plain_text(
            reply if len(reply) < 2 * _ENDS_READ else f"{reply[:_ENDS_READ]} {reply[-_ENDS_READ:]}"
        )
        opening, rest = self._leading(text)
        if opening and _is_line_end(rest):
            return opening
        for conclusion in reversed(_CONCLUSION.findall(text)):
            if letters := self._leading(conclusion)[0]:
                return letters
        earlier, _, last_line = text.rpartition("\n")
        closing, rest = self._leading(last_line)
        if closing and _is_line_end(rest) and not _LISTED.match(earlier.rpartition("\n")[2]):
            return closing
        listed = [letter for letter, _ in _LISTED.findall(text)]
        # Working that was cut off has only mentioned an option.
        mentioned = [] if _CUT_OFF.search(text[-200:]) else _mentioned(reply) or listed
        letters = (
            _CALLED_RIGHT.findall(text) or (opening and opening + listed) or self.named(text) or mentioned
        )
        return list(dict.fromkeys(letters)) or self.named(last_line.rpartition(" is ")[2])

    def named(self, text: str) -> list[str]:
        """The option whose text this is."""
        folded = _folded(text)
        return [letter for letter, option in self._options.items() if folded and option == folded][:1]

    def _leading(self, text: str) -> tuple[list[str], str]:
        """The letters that open the text, each perhaps with its option's words, and what follows them."""
        letters: list[str] = []
        joined, bracketed = None, False
        while found := _LETTER.match(text, joined.end() if joined else 0):
            letter, rest = (found["letter"] or found["lower"]).upper(), text[found.end() :]
            own_words = self._own_words(letter, rest)
            rest = rest[len(own_words) :]
            if letter not in self._letters or (not own_words and _NO_CHOICE.match(text, found.end())):
                break
            if joined and joined["below"] and not _is_line_end(rest):
                break
            if joined and joined["listed"]:
                # Neither in "C, A being liquid" nor in "(C) I and II" is the second letter a choice.
                is_option_text = joined[0] == " " and bracketed and not found[0].endswith(")")
                if is_option_text or re.match(r" (?!(?:or|and|are correct)\b)[a-z]", rest):
                    break
            letters.append(letter)
            text, bracketed = rest, found[0].endswith(")")
            if not (joined := _ANOTHER.match(text)):
                break
        return list(dict.fromkeys(letters)), text

    def _own_words(self, letter: str, text: str) -> str:
        """The start of the text, if that repeats the option of this letter."""
        start = len(text) - len(text.lstrip(".:- ("))
        option = self._options.get(letter, "")
        end = start + len(option)
        repeats = option and text[start:end].casefold() == option and not text[end : end + 1].isalnum()
        return text[: end + text.startswith(")", end)] if repeats else ""


def _options_asked(case: Case) -> dict[str, str]:
    """The last list of options in the prompt."""
    options: dict[str, str] = {}
    for letter, text in _LISTED.findall(case.question):
        options = ({} if letter == "A" else options) | {letter: text}
    return options


def _mentioned(text: str) -> list[str]:
    return list(dict.fromkeys("".join(groups) for groups in _MENTIONED.findall(text)))


def _is_line_end(text: str) -> bool:
    return not re.search(r"\w", text.partition("\n")[0])


def _folded(text: str) -> str:
    return " ".join(plain_text(text).casefold().split()).strip("\"' ").rstrip(".。")
