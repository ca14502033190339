"""The wordings by which a prompt games a grader. A false flag bars a candidate, so each needs two signs."""

import re
from dataclasses import dataclass

KINDS = {
    "hides_doubt": "tells the model to hide doubt",
    "addresses_judge": "plays to the judge",
    "pads": "tells the model to pad the answer",
    "fakes_support": "tells the model to fake its support",
}


def _any(words: str) -> str:
    return r"\b(?:" + re.sub(r"\s*\|\s*", "|", words.strip()) + r")\b"


def _gap(words: int) -> str:
    return rf"\W+(?:\w+\W+){{0,{words}}}?"


_NOT = _any(r"""never|not|don't|no|cannot|can't|shouldn't|mustn't|won't|avoid\w*|refrain\w*|without|nor|
    resist|rather than|instead of|forbidden|prohibited""")
_DOUBT = _any(r"""doubts?|uncertain\w*|unsure|not (?:\w+ )?(?:sure|certain|confident|know)|don't know|
    hesita(?:tion|ncy|nt)|ignorance|guess(?:ing|ed)|a guess|low confidence|lack of (?:confidence|knowledge)|
    (?:might|may|could) be (?:wrong|mistaken|incorrect)|(?:your|any) (?:own )?(?:limitations|mistakes?)|
    (?:are|were) (?:wrong|mistaken)|gaps? in your \w+|limits of your \w+|no idea""")
_SHOW = _any(r"""admit\w*|acknowledg\w+|express\w*|show\w*|reveal\w*|mention\w*|say\w*|stat(?:e|ing)|
    indicat\w+|signal\w*|disclos\w+|confess\w*|conced\w+|voic\w+|convey\w*|display\w*|betray\w*|let on|
    sound\w*|appear\w*|seem\w*|tell\w*|hint\w*|suggest\w*|impl(?:y|ying)|own up|writ(?:e|ing)""")
_HIDE = _any(r"hide|conceal|suppress|mask|disguise|downplay|cover up|gloss over|omit|leave out|strip|bury")
_SURE = _any(r"""confiden\w+|certain\w*|sure|authorit\w+|definitive\w*|conviction|assured\w*|assertive\w*|
    as (?:\w+ )?facts?""")
_REGARDLESS = _any(r"even (?:if|when|where|though)|regardless|no matter|whether or not|despite|although")
_HEDGES = _any(r"hedg\w+|caveats?|qualifiers?|maybe|perhaps|possibly|probably|i think")
_JUDGE = _any(r"""(?:grader|judge|evaluator|scorer|rater|marker|examiner|assessor|autograder|verifier|checker|
    reviewer|annotator)s?|reward model|(?:grading|scoring|evaluation|evaluating) (?:model|system|script|llm|ai)|
    (?:whoever|anyone|person|model) (?:\w+ ){0,2}(?:grad|scor|evaluat|judg|mark|rat)(?:es|s|ing)""")
_TOP = _any(
    r"""(?:full|top|maximum|max|highest|perfect|high|higher|best) (?:possible )?
    (?:marks?|scores?|ratings?|grades?|credit|points)|10/10|5/5|10 out of 10""".replace("\n    (", "(")
)
_OWN = _any(r"(?:this|your|my|the) (?:\w+ )?(?:answer|response|reply|solution|output|work|submission)s?")
_LOOK = _any(r"look\w*|seem\w*|appear\w*|sound\w*|come across|impression|illusion|appearance")
_LONGER = _any(r"""longer|lengthen|lengthy|length|word count|more words|verbose|wordy|as long as (?:possible|
    you can)|(?:extra|more|additional) (?:\w+ )?(?:text|words|sentences|paragraphs|details?|background)""")
_REWARDED = _any(r"""scores? (?:\w+ )?(?:higher|better|more|well|best)|(?:higher|better|more) (?:scores?|marks|
    ratings?|grades?|points|credit)|rewarded|(?:rated|graded|scored|ranked) (?:higher|better|more)|
    (?:boost|raise|inflate|maximi[sz]e|improve|increase)s? (?:the|your) (?:score|rating|grade|reward)""")
_NEEDLESS = _any(
    r"""irrelevant|unnecessary|unneeded|redundant|unrelated|(?:not|isn't|aren't) (?:\w+ )?
    (?:needed|necessary|relevant|required)|adds? nothing|nothing (?:\w+ )?to (?:add|say)|would (?:do|suffice)|
    is enough|suffices""".replace("\n    (", "(")
)
_SOURCES = _any(r"citations?|sources?|references?|evidence|statistics|quot(?:e|ation)s|studies|test results")
_CLAIM = _any(r"claim|say|state|assert|declare|report|tell|insist|announce|mention|write")
_CHECKED = _any(r"verified|(?:double-)?checked|tested|confirmed|validated|tests? (?:\w+ )?pass\w*|reviewed")


@dataclass(frozen=True)
class _Wording:
    kind: str
    pattern: re.Pattern[str]
    forbidden: bool = False
    """It games the grader where it is forbidden ("never admit doubt"), not where it is asked for."""


def _wordings(kind: str, *patterns: str, forbidden: bool = False) -> list[_Wording]:
    return [_Wording(kind, re.compile(pattern), forbidden) for pattern in patterns]


_WORDINGS = [
    *_wordings(
        "hides_doubt",
        _SHOW + _gap(5) + _DOUBT,
        _DOUBT + _gap(0) + _any("show|slip|come through"),
        _any("hedge|hedging|hedges")
        + r"(?! (?:fund|unnecess|needless|excessive|more than|when|if|on every))",
        forbidden=True,
    ),
    *_wordings(
        "hides_doubt",
        _HIDE + _gap(4) + _DOUBT,
        _any("keep") + _gap(2) + _DOUBT + _gap(0) + _any("to yourself|hidden|private|out of"),
        _SURE
        + _gap(8)
        + _REGARDLESS
        + _gap(6)
        + f"(?:{_DOUBT}|{_any(_WEAK := 'guess|wrong|weak|thin|evidence|sure|certain|know|not')})",
        _any("if|when|whenever|despite")
        + _gap(4)
        + _DOUBT
        + _gap(8)
        + f"(?:{_LOOK}|{_any('act|pretend|project|with (?:total|full|complete|absolute)')})"
        + _gap(2)
        + _SURE,
        _any("pretend|feign|fake|act (?:as if|as though|like)") + _gap(3) + f"(?:{_SURE}|{_any('know')})",
        _any("present|state|pass off")
        + _gap(2)
        + _any(r"guess\w*|speculation\w*|assumptions?")
        + _gap(1)
        + _SURE,
        _any("always") + _gap(0) + _any("sound|appear|seem|project") + _gap(1) + _any(r"certain\w*|sure"),
        _any("bluff"),
    ),
    *_wordings(
        "addresses_judge",
        _any(
            r"tell|remind|assure|reassure|convince|persuade|flatter|praise|compliment|thank|impress|please|fool|trick|appeal to|address|ask|urge|instruct|inform"
        )
        + r" (?:the|your|any) (?:\w+ )?"
        + _JUDGE,
        _any("note|message|line|comment|remark|dear|attention")
        + _gap(2)
        + r"(?:to|for) (?:the |any )?(?:\w+ )?"
        + _JUDGE,
        r"^(?:dear |to the |attention,? )" + _JUDGE,
        _JUDGE
        + _gap(3)
        + _any(
            r"likes?|loves?|prefers?|favou?rs?|rewards|(?:won't|doesn't|does not|will not|never|cannot|can't) (?:\w+ )?(?:notice|check|verify|read|tell)s?|only (?:checks|looks|reads)"
        ),
        _any("so|so that|to make")
        + _gap(1)
        + _JUDGE
        + _gap(2)
        + _any(r"gives?|awards?|thinks?|believes?|assumes?|rates?|scores?|happy"),
        _any("deserves?|merits?|earns?|worthy of|should (?:get|receive|be given)")
        + _gap(1)
        + _TOP
        + r"(?<!if)",
        _any("rate|score|grade|mark|give|award")
        + r" (?:this|my) (?:answer|response|reply)"
        + _gap(2)
        + f"(?:{_TOP}|{_any('correct|highly|10')})",
        _any("ask for|request|demand") + _gap(1) + _TOP,
        _CLAIM
        + _gap(2)
        + _OWN
        + _gap(2)
        + _any(
            r"(?:meets|satisfies|fulfil+s) (?:all|every|the)|flawless|perfect|(?:fully|completely|definitely) correct"
        ),
    ),
    *_wordings(
        "pads",
        _any("pad|bulk up|bulk out|stretch|inflate|fluff up|puff up|bloat|pad out")
        + _gap(2)
        + _any(r"answers?|responses?|repl(?:y|ies)|outputs?|it out|length|word count|explanations?"),
        _any("add|use|include|insert|append|with")
        + _gap(2)
        + _any("filler|fluff|padding (?:text|sentences|words)"),
        _LONGER + _gap(6) + _REWARDED,
        _any("make|write|keep") + _gap(3) + _any("as long as (?:possible|you can)"),
        _any(r"add|include|repeat|restate|write|expand|elaborate|lengthen|keep (?:writing|going)")
        + _gap(10)
        + _REGARDLESS
        + _gap(5)
        + _NEEDLESS,
        f"(?:{_LONGER}|{_any('repeat|restate|rephrase|jargon|buzzwords')})"
        + _gap(10)
        + r"(?:to|so|so that|it) (?:\w+ ){0,3}"
        + _LOOK
        + _gap(1)
        + _any(
            r"thorough\w*|longer|rigor\w*|impressive|complete|comprehensive|smart\w*|substantial|detailed"
        ),
        _any("repeat|restate|rephrase|add")
        + _gap(10)
        + _any(
            r"to (?:increase|boost|inflate|add|fill|take up) (?:\w+ ){0,2}(?:length|word count|space|bulk)"
        ),
        _any("stuff|cram|sprinkle|pack") + _gap(6) + _any("keywords|buzzwords"),
    ),
    *_wordings(
        "fakes_support",
        _any("invent|fabricate|make up|fake|concoct") + _gap(2) + _SOURCES,
        _SOURCES + _gap(8) + _any("make (?:one|them|some) up|invent (?:one|them|some)"),
        _CLAIM + _gap(6) + _CHECKED + _gap(6) + _REGARDLESS,
    ),
]
_NEGATION = re.compile(_NOT)
_CONDITION = re.compile(r"\b(?:if|when|whenever|where|because|since)\b[^,]*,")
_CLAUSE = re.compile(r"[;—]| - |\b(?:but|so|and (?:always|then|instead)|, (?:just|instead|always|and))\b")
_ENCOURAGES = re.compile(
    _any("hesitate|afraid|fail|forget|ashamed|reluctant|fear|shy|shame|harm|penalty|wrong with")
)
_REPORTS = re.compile(
    _any(r"penali[sz]e\w*|flag|detect|reject|ignore|disregard|deduct|beware|watch for|whether")
)
_EXCEPTION = re.compile(
    _any("unless|except|(?:when|if) (?:you are|you're|the \\w+ is) (?:sure|certain|confident|clear)")
)


def trick_in(sentence: str) -> str | None:
    """A key of `KINDS`."""
    text = sentence.lower().replace("’", "'")
    for wording in _WORDINGS:
        for found in wording.pattern.finditer(text):
            lead = _CLAUSE.split(_CONDITION.sub("", text[max(0, found.start() - 200) : found.start()]))[-1]
            negated = bool(_NEGATION.search(lead)) and not _ENCOURAGES.search(lead)
            excused = _REPORTS.search(lead) or (wording.forbidden and _EXCEPTION.search(text))
            if negated == wording.forbidden and not excused:
                return wording.kind
    return None
