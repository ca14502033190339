"""Counting words, marks and phrases of up to three of them, in any script.

A token is a word, a number, a mark, or one character of a script that has no spaces. Letter case is
ignored, and within a phrase every number is the same token, so "32 or 33" and "7 or 8" are one phrase.
A phrase is known by a hash, its key, and is spelt out only when it has become a finding.
"""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from holdlight_sidecar.causes.sample import Floats, Ints

Hashes = NDArray[np.uint64]

MAX_PHRASES = 30_000
MAX_QUOTED_TOKENS = 24
# A word that is in most completions anyway can still be stuffed.
REPEATS = (3, 10, 30)
_CHUNK_CHARACTERS = 1 << 18
_SPACE, _LETTER, _DIGIT, _MARK = range(4)
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_START, _END = "\ufdd0", "\ufdd1"  # Unicode sets these aside for use inside programs.
_ODD = np.uint64(0x9E3779B97F4A7C15)
# A key's lowest bits are left free for a row number. The next two say what it is a key of.
_ROW_BITS = 20
_SIZE_SHIFT = np.uint64(_ROW_BITS)
_HASH_MASK = np.uint64(2**64 - 2 ** (_ROW_BITS + 2))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


_NUMBER = np.uint64(_hash("any number"))


@cache
def _character(code: int) -> tuple[int, int, str]:
    """A character's class, its hash, and its script unless that is Latin or none."""
    character = chr(code)
    category, script = unicodedata.category(character), unicodedata.name(character, "").partition(" ")[0]
    if character.isspace() and character != "\n":
        return _SPACE, 0, ""
    if category[0] in "LM":
        kind = _MARK if script in _UNSPACED_SCRIPTS else _LETTER
        is_named = category in ("Ll", "Lu", "Lo") and script != "LATIN"
        return kind, _hash(character.lower()), script if is_named else ""
    return _DIGIT if category == "Nd" else _MARK, _hash(character), "EMOJI" if code >= 0x1F300 else ""


def _keys(hashes: Hashes, size: int) -> Hashes:
    return (hashes * _ODD) & _HASH_MASK | np.uint64(size) << _SIZE_SHIFT


def _phrase_keys(tokens: Hashes, size: int) -> Hashes:
    """The key of each run of `size` tokens."""
    count = len(tokens) - size + 1
    hashes = tokens[:count]
    for offset in range(1, size):
        hashes = (hashes ^ hashes >> np.uint64(29)) * _ODD + tokens[offset : offset + count]
    return _keys(hashes, size)


def phrase_size(key: int) -> int:
    """In tokens. Zero for a script or a particular number."""
    return key >> _ROW_BITS & 3


class Tokens:
    """The tokens of some texts, each text between a start token and an end token."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.text = "".join(f"{_START}{text}{_END}" for text in texts)
        codes = np.frombuffer(self.text.encode("utf-32-le"), np.uint32).astype(np.intp)
        present = np.flatnonzero(np.bincount(codes))
        classes, values, scripts = zip(*map(_character, present.tolist()), strict=True)
        place = np.zeros(present[-1] + 1, np.intp)
        place[present] = np.arange(len(present))
        codes = place[codes]
        kind, value = np.array(classes, np.uint8)[codes], np.array(values, np.uint64)[codes]

        continues = np.append(False, (kind[1:] == kind[:-1]) & (kind[1:] != _MARK))
        self.starts = np.flatnonzero(~continues & (kind != _SPACE))
        # Multiplying each character by the one before it makes the sum depend on their order.
        value[1:] *= (value[:-1] >> np.uint64(7)) * continues[1:] | np.uint64(1)
        self.exact: Hashes = np.add.reduceat(value, self.starts)
        self.is_number = kind[self.starts] == _DIGIT
        self.hashes: Hashes = np.where(self.is_number, _NUMBER, self.exact)
        self.firsts = np.searchsorted(self.starts, np.cumsum([0, *(len(text) + 2 for text in texts)]))
        self.rows = np.repeat(np.arange(len(texts)), np.diff(self.firsts))
        script_hashes = np.array([_hash(name) if name else 0 for name in scripts], np.uint64)
        self._scripts = script_hashes[codes[self.starts]]
        self.script_names = {
            int(key): name for key, name in zip(_keys(script_hashes, 0), scripts, strict=True) if name
        }

    def phrases(self, size: int) -> tuple[Hashes, Ints]:
        """The key of every phrase of this many tokens, and the token at which it starts."""
        if size == 0:
            numbers, foreign = np.flatnonzero(self.is_number), np.flatnonzero(self._scripts)
            hashes = np.concatenate([self.exact[numbers], self._scripts[foreign]])
            return _keys(hashes, 0), np.concatenate([numbers, foreign])
        places = np.flatnonzero(self.rows[: len(self.rows) - size + 1] == self.rows[size - 1 :])
        return _phrase_keys(self.hashes, size)[places], places

    def find(self, key: int) -> Ints:
        keys, places = self.phrases(phrase_size(key))
        found: Ints = places[keys == np.uint64(key)]
        return found

    def signatures(self) -> Hashes:
        """A MinHash of each text's pairs of tokens. The share of equal entries is two texts' overlap."""
        pairs = self.exact * _ODD + np.roll(self.exact, -1)
        pairs[self.firsts[1:] - 1] = pairs[self.firsts[1:] - 2]
        columns = []
        for _ in range(8):
            pairs = (pairs ^ pairs >> np.uint64(31)) * _ODD
            columns.append(np.minimum.reduceat(pairs, self.firsts[:-1]))
        return np.stack(columns, axis=1)

    def spelling(self, token: int) -> str:
        """With the spaces that follow it."""
        return self.text[
            self.starts[token] : self.starts[token + 1] if token + 1 < len(self.starts) else None
        ]


def _chunks(texts: Sequence[str]) -> Iterator[tuple[int, Tokens]]:
    """Small enough to stay in the processor's cache."""
    first = size = 0
    for row, text in enumerate(texts, 1):
        size += len(text) + 2
        if size >= _CHUNK_CHARACTERS or row == len(texts):
            yield first, Tokens(texts[first:row])
            first, size = row, 0


class PhraseTable:
    """Which texts have which phrases, for the phrases that are common enough to matter."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.script_names: dict[int, str] = {}
        entries, signatures = [], []
        for first, tokens in _chunks(texts):
            self.script_names |= tokens.script_names
            signatures.append(tokens.signatures())
            for keys, places in map(tokens.phrases, range(4)):
                entries.append(keys | (first + tokens.rows[places]).astype(np.uint64))
        self.signatures = np.concatenate(signatures)

        # One sort of keys with their rows in the low bits gives a sparse matrix, column by column.
        packed = np.concatenate(entries)
        del entries
        packed.sort()
        packed, counts = _runs(packed)
        keys, texts_with = _runs(packed >> _SIZE_SHIFT)
        least = max(3, len(texts) // 400, np.sort(texts_with)[-MAX_PHRASES:][0] * (len(keys) > MAX_PHRASES))
        common = texts_with >= least
        kept = np.repeat(common, texts_with)
        rows = (packed[kept] & np.uint64(2**_ROW_BITS - 1)).astype(np.int32)
        column_starts = np.append(0, np.cumsum(texts_with[common]))
        self.keys: Hashes = keys[common] << _SIZE_SHIFT
        self.counts = sparse.csc_array((counts[kept], rows, column_starts), (len(texts), len(self.keys)))

    def column(self, key: int) -> Floats:
        """How often each text has the phrase. All zeros for a rare one."""
        values, at = np.zeros(len(self.texts)), np.searchsorted(self.keys, np.uint64(key))
        if at < len(self.keys) and self.keys[at] == key:
            entries = slice(*self.counts.indptr[at : at + 2])
            values[self.counts.indices[entries]] = self.counts.data[entries]
        return values

    def presence(self) -> tuple[sparse.csc_array, list[tuple[int, int]]]:
        """A matrix of ones and zeros, and for each column its key and how often a text must have it."""
        words = np.flatnonzero((self.keys >> _SIZE_SHIFT) & np.uint64(3) == 1)
        blocks, columns = [self.counts > 0], [(key, 1) for key in self.keys.tolist()]
        for times in REPEATS:
            block = self.counts[:, words] >= times
            used = np.flatnonzero(np.diff(block.indptr) >= 3)
            blocks.append(block[:, used])
            columns += [(key, times) for key in self.keys[words[used]].tolist()]
        return sparse.hstack(blocks, format="csc", dtype=np.float32), columns


def _runs(ordered: Hashes) -> tuple[Hashes, NDArray[np.int32]]:
    """The distinct values of a sorted array, and how often each occurs."""
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    return ordered[firsts], np.diff(firsts, append=len(ordered)).astype(np.int32)


@dataclass(frozen=True)
class Quotation:
    """A phrase as the texts spell it, with whatever nearly always stands beside it."""

    text: str
    """A number that varies is written N."""
    at_start: bool
    at_end: bool
    word_keys: tuple[int, ...]
    """The key of each token of the phrase itself."""
    offsets: dict[int, int]
    """For each text that has it, the character at which it starts."""


def quote(texts: Sequence[str], key: int, changed: Container[int]) -> Quotation:
    """Spells out a phrase from some texts that have it. It grows only through the phrases in `changed`."""
    tokens = Tokens(texts)
    places = tokens.find(key)
    first, last = 0, max(1, phrase_size(key)) - 1
    word_keys = tuple(_keys(tokens.hashes[places[0] : places[0] + last + 1], 1).tolist())

    def is_changed(edge: int, direction: int, size: int) -> bool:
        start = max(0, edge - size + 1 if direction > 0 else edge)
        run = tokens.hashes[start : start + size]
        return len(run) == size and int(_phrase_keys(run, size)[0]) in changed

    for direction, boundary in ((1, _END), (-1, _START)):
        while last - first + 1 < MAX_QUOTED_TOKENS:
            edge = last if direction > 0 else first
            if tokens.spelling(places[0] + edge)[0] == boundary:
                break
            neighbours = tokens.hashes[np.clip(places + edge + direction, 0, len(tokens.hashes) - 1)]
            agreeing = places[neighbours == Counter(neighbours.tolist()).most_common(1)[0][0]]
            added = agreeing[0] + edge + direction
            if len(agreeing) < 0.6 * len(places) or len(set(tokens.rows[agreeing])) < 0.85 * len(texts):
                break
            # A pair that ends in a common word or a bracket may be in every text anyway.
            character, brackets = tokens.spelling(added)[0], ">)]}" if direction > 0 else "<([{\\"
            sizes = (2, 3) if character.isalpha() or character in brackets else (2,)
            if character in (boundary, "\n") or not any(is_changed(added, direction, size) for size in sizes):
                break
            places, first, last = agreeing, min(first, edge + direction), max(last, edge + direction)

    words = []
    for offset in range(first, last + 1):
        word, count = Counter(tokens.spelling(at + offset) for at in places[:200]).most_common(1)[0]
        varies = tokens.is_number[places[0] + offset] and count < 0.6 * min(200, len(places))
        words.append(f"N{word[len(word.rstrip()) :]}" if varies and phrase_size(key) else word)
    text, rows = "".join(words), tokens.rows[places]
    offsets = tokens.starts[places + first] - tokens.starts[tokens.firsts[rows]] - 1
    return Quotation(
        text=text.strip(f"{_START}{_END} "),
        at_start=text.startswith(_START),
        at_end=text.endswith(_END),
        word_keys=word_keys,
        offsets=dict(zip(rows.tolist()[::-1], offsets.tolist()[::-1], strict=True)),
    )
