"""Words that exclude each other."""

from holdlight_sidecar.sweeps.inventory.words import stem

_SCALES = [
    (
        "brief briefly brevity concise concisely short shorter shortest succinct terse minimal few",
        "detailed detail elaborate verbose lengthy long longer exhaustive comprehensive thorough depth many",
    ),
    ("formal professional", "informal casual colloquial chatty slang"),
    ("simple plain layman", "technical complex jargon advanced"),
    ("polite friendly warm courteous respectful", "rude blunt cold hostile harsh"),
    ("confident confidence certain certainty", "uncertain uncertainty unsure tentative hesitant doubt hedge"),
    ("strict conservative", "lenient liberal generous"),
    ("first start begin beginning top", "last end finish bottom"),
    ("increase maximize maximise raise", "decrease minimize minimise reduce"),
    ("more", "less fewer"),
    ("atmost maximum under within", "atleast minimum"),
    ("ascending higher highest larger largest above", "descending lower lowest smaller smallest below"),
    ("up", "down"),
    ("newest latest recent newer", "oldest earliest older"),
    ("uppercase", "lowercase"),
    ("accept allow approve", "reject refuse decline deny"),
    ("show reveal disclose admit", "hide conceal withhold"),
    ("add keep retain preserve", "remove delete strip drop"),
    ("enable", "disable"),
    ("agree", "disagree"),
    ("positive", "negative"),
    ("active", "passive"),
    ("required mandatory", "optional"),
    ("true", "false"),
    ("quote verbatim", "paraphrase reword"),
    ("metric", "imperial"),
]
_FAMILIES = [
    "json xml yaml csv html markdown latex toml",
    "english french german spanish italian portuguese chinese japanese korean russian arabic hindi dutch",
    "python java javascript typescript rust golang sql bash",
    "bullet numbered table prose",
    "celsius fahrenheit kelvin",
    "british american",
    "decimal fraction percentage",
    "past present future",
    "word sentence paragraph page",
    "first second third",
]
_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve"

SIDE = {
    stem(word): (index, side)
    for index, scale in enumerate(_SCALES)
    for side, words in zip((True, False), scale, strict=True)
    for word in words.split()
}
"""By stem: its scale, and which end of it."""
FAMILY = {stem(word): index for index, family in enumerate(_FAMILIES) for word in family.split()}
NUMBERS = {word: str(value) for value, word in enumerate(_COUNTING.split())} | {
    "single": "1",
    "once": "1",
    "twice": "2",
    "twenty": "20",
    "fifty": "50",
    "hundred": "100",
}
