"""Keeping credentials out of the log, which nobody can edit afterwards."""

import json
import os
import re
from functools import lru_cache

REDACTED = "<REDACTED>"
# A shorter value, such as "true", would match ordinary text.
MIN_SECRET_CHARACTERS = 8

_SECRET_WORDS = {"token", "key", "apikey", "secret", "password", "passwd", "credential", "credentials"}
_SECRET_WORDS |= {"auth", "authorization", "cookie", "webhook", "dsn"}
# Any other key is as likely to name a column as to open a door.
_KINDS_OF_KEY = {"api", "access", "secret", "private", "auth", "license", "account", "signing", "encryption"}
# One ordinary word, or a tokenizer's special token.
_PLAIN = re.compile(r"[A-Z]?[a-z]{,10}|[<\[]\D*[>\]]")
# What generated values have and names do not.
_LETTER_AND_DIGIT = re.compile(r"(?=[A-Za-z]\d|\d[A-Za-z])")
_LONG_RUN = re.compile(r"[A-Za-z\d]{20}")

# Hugging Face, GitHub, OpenAI and Anthropic, Slack, AWS, Google, private keys, and passwords in URLs.
_SHAPES = re.compile(
    r"(?:\b|(?<=\\[nrt]))(?:"
    r"(?:hf|api_org|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{22,}"
    r"|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[^-\"]|-(?!----))*(?:-----END [A-Z ]*-----)?"
    r"|(?<=://)[^\s/:@\"\\]*:[^\s/@\"\\]+(?=@)",
    re.ASCII,
)
# Every shape contains one of these, which are found 100 times faster. A lone character is faster still.
_SIGNS = {
    "_": re.compile(r"_\w{22}", re.ASCII),
    "-": re.compile(r"-(?:(?<=sk-)[\w-]{20}|(?<=xox.-)|(?<=KEY-))", re.ASCII),
    "A": re.compile(r"I[Az][\w-]{16}", re.ASCII),
    "@": re.compile(r"://[^\s/@]*@", re.ASCII),
}


def words_of(name: str) -> list[str]:
    """The lower-case words of a name in any style: `HF_TOKEN`, `apiKey` or `wandb.api-key`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    words = words_of(name)
    return not _SECRET_WORDS.isdisjoint(words) and words[-1] not in ("file", "path", "dir", "sock")


def is_a_credential(name: str, value: str) -> bool:
    """Whether a variable holds a secret. `PROMPT_KEY=question` and `EOS_TOKEN=<|im_end|>` do not."""
    if len(value) < MIN_SECRET_CHARACTERS or _PLAIN.fullmatch(value):
        return False
    *others, last = words_of(name)
    is_plainly_named = not _KINDS_OF_KEY.isdisjoint(others) if last == "key" else last in _SECRET_WORDS
    return is_plainly_named or len(_LETTER_AND_DIGIT.findall(value)) > 3 or bool(_LONG_RUN.search(value))


class Redactor:
    """Replaces the values of this process's secret variables, and anything shaped like a known token."""

    def __init__(self) -> None:
        values = {
            value
            for name in filter(names_a_secret, os.environ)
            if is_a_credential(name, value := os.environ.get(name, "").strip())
        }
        values |= {json.dumps(value, ensure_ascii=False)[1:-1] for value in values}
        # Longest first, since one may contain another.
        self._values = sorted(values, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, REDACTED)
        for character, sign in _SIGNS.items():
            if character in text and sign.search(text):
                return _SHAPES.sub(REDACTED, text)
        return text
