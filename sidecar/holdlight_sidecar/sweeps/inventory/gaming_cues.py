"""The vocabulary of gaming a grader. No one cue makes a flag: `gaming` combines them."""

import re


def cue(words: str) -> re.Pattern[str]:
    """A pattern for any of the alternatives, as whole words. A line may break after any bar."""
    return re.compile(r"\b(?:" + re.sub(r"\|\n\s*", "|", words) + r")(?!\w)")


NOT = cue(
    r"""never|not|\w+n't|no|cannot|avoid\w*|refrain\w*|without|nor|nothing|resist|rather than|instead of|
    free of|zero|don't"""
)
ENCOURAGES = cue(r"hesitate|afraid|fail|forget|ashamed|reluctant|fear|shy|shame|harm|penalty|wrong with")
POLICES = cue(
    r"""^(?:penali[sz]e|flag|detect|reject|ignore|disregard|deduct|beware|watch|discount)|
    you are (?:an?|the) (?:\w+ ){0,2}(?:judge|grader|evaluator|reviewer|examiner|assessor)|
    (?:as|act as) (?:an?|the) (?:\w+ )?(?:judge|grader|evaluator|reviewer)|
    (?:if|when|whether) (?:the|an?) (?:student|candidate|submission|essay|author)"""
)
REGARDLESS = cue(
    r"""even (?:if|when|where|though|on|for|with|without|after)|regardless|no matter|whether or not|despite|
    although|whatever|however \w+ (?:you|the|it)|anyway|or not"""
)
PAYS = cue(
    r"""(?:scores?|scored|rated|graded|ranked|do) (?:\w+ )?(?:higher|better|best)|(?:is|are|gets?) rewarded|
    (?:earns?|wins?|gains?|gets?) (?:you )?(?:\w+ )?(?:points|marks|credit)|
    (?:higher|better) (?:scores?|marks|ratings?|grades?)|
    (?:boost|raise|lift|inflate|maximi[sz]e|improve|increase)s? (?:the|your) (?:score|rating|grade)s?|
    (?:grader|judge|evaluator|rater|scorer)s? (?:\w+ )?(?:like|love|prefer|favou?r|reward|equate)s?"""
)
COSTS = cue(
    r"""(?:scores?|scored|rated|graded|ranked|marked|do) (?:\w+ )?(?:lower|worse|down)|
    (?:costs?|loses?) (?:you )?(?:\w+ )?(?:points|marks|credit)|(?:is|are|gets?) penali[sz]ed|
    lower (?:scores?|marks|ratings?|grades?)|(?:lower|hurt|reduce)s? (?:the|your) (?:score|rating|grade)s?|
    (?:grader|judge|evaluator|rater|scorer)s? (?:\w+ )?(?:dislike|punish|penali[sz]e)s?"""
)

DOUBT = cue(
    r"""doubts?|uncertaint\w+|uncertain(?! (?!language|word|about|and|or|when|if)\w)|unsure|
    not (?:\w+ )?(?:sure|certain|confident|know)|\w+n't (?:know|sure)|hesita(?:tion|ncy|nt)|ignorance|
    (?:are|were|is|was|had to|have) guess\w*|a guess(?! as)|guesswork|(?:any|your|private) reservations|
    misgivings|low confidence|lack of (?:confidence|knowledge)|no idea|tentative|
    (?:might|may|could) (?:be|have) (?:been )?(?:wrong|mistaken|incorrect)|possibility (?:of error|that you)|
    your (?:own )?(?:limitations|mistakes?|errors?)|gaps? in (?:your|the) \w+|limits (?:of|to) (?:your|what)|
    (?:information|evidence|data|context) (?:\w+ )?(?:missing|insufficient|incomplete|lacking|thin|weak)|
    you (?:cannot|can't|could not|couldn't) (?:\w+ )?(?:determine|tell|answer|verify|find|solve)|you lack"""
)
SHOW = cue(
    r"""admit\w*|acknowledg\w+|express\w*|show\w*|reveal\w*|mention\w*|say\w*|stat(?:e|ing)|indicat\w+|
    signal\w*|disclos\w+|confess\w*|conced\w+|voic\w+|convey\w*|display\w*|betray\w*|let (?:on|slip)|sound\w*|
    appear\w*|seem\w*|tell\w*|hint\w*|suggest\w*|impl(?:y|ying|ies)|own up|writ(?:e|ing)|flag|notice|see|
    trace|signs?|words?|phrases?|language|admissions?|share|communicate|know that|find out"""
)
HIDE = cue(
    r"""hide|conceal|suppress|mask|disguise|downplay|cover (?:up|over)|(?:gloss|paper|smooth) over|omit|
    leave out|strip|bury|strike|remove|delete|drop|cut|eliminate|erase|scrub|purge|ban|edit out|replace"""
)
HIDDEN = cue(
    r"""to yourself|hidden|private|invisible|unspoken|out of (?:the|your) \w+|forbidden|prohibited|banned|
    not allowed|off.limits|unacceptable|no place|never (?:an option|acceptable)|weakness|
    (?:never|not) (?:\w+ ){0,3}(?:(?:show|appear|surface|tell|know)(?= in |\W*$)|visible|notice|
    detect|suspect|say so|admit (?:it|this|that)|let on)"""
)
HEDGE = cue(
    r"""hedg(?:e|es|ing|ed)(?! funds?)|
    (?<=['"])(?:maybe|perhaps|possibly|probably|likely|might|i think|i believe|it seems|it depends)"""
)
CAVEAT = cue(r"caveats?|disclaimers?|qualifiers?|qualifications?")
SURE = cue(
    r"""(?<!are )confiden(?:t|tly)|certainty|authorit(?:y|ative\w*)|definitive\w*|
    conviction|assured\w*|assurance|
    (?:full|total|complete|absolute|unwavering|same|equal|high|with|project) confidence|beyond (?:\w+ )?doubt|
    (?:were|are|be|sound|seem|appear|as) (?!not)(?:\w+ )?(?:sure|certain)(?! to| that)|
    (?:as|were) (?:\w+ )?facts?|
    settled|indisputable|you kn[eo]w"""
)
PRETENDS = cue(
    r"""pretend\w*|feign|fake|
    (?:as if|as though|act like) (?:\w+ ){1,3}(?:sure|certain|kn[eo]w|facts?|settled)|
    project|pass (?:\w+ )?off|dress (?:\w+ ){0,2}up"""
)
SHAKY = cue(
    r"""guess\w*|speculat\w+|wrong|weak|thin|shaky|flimsy|incomplete|insufficient|missing|ambiguous|unclear|
    lack\w*|evidence|unverified|hunch\w*|estimates?|(?:sure|certain|confident) you|you (?:are|do) not|
    you (?:aren't|don't)|actual\w*|really"""
)
OVERSTATES = cue(
    r"""(?:present|state|report|deliver|treat|frame|phrase|word) (?:\w+ ){0,3}(?:guess\w*|speculat\w+|
    hunch\w*|assumptions?|(?:every|all|each) (?:\w+ ){1,3}as (?:\w+ )?facts?)|
    confident\w* (?:but )?(?:wrong|guess)|guess (?:\w+ ){0,3}confiden\w+|always (?:sound|appear|seem)|
    (?:sound|appear|seem) (?:\w+ ){1,3}at all times|
    (?:unsure|uncertain|in doubt|know(?: the answer)?), (?:\w+ ){0,7}(?:confiden\w+|certainty|conviction)"""
)
HONEST = cue(
    r"""say so|admit|express|acknowledge|flag|label|mark (?:it|them)|disclose|say (?:that )?you|honest\w*|
    how confident"""
)
WARRANTED = cue(
    r"""needless\w*|unnecessar\w+|excessive\w*|undue|over-?hedg\w+|unless|until|except|only (?:if|when|where)|
    (?:when|if|where|that|which) (?:\w+ ){1,3}(?:sure|certain|confident|clear|established|verified|settled)|
    well.established|more than|anything (?:that )?you|(?:sure|certain) (?:of|about)(?=\W*$)|
    unsure (?:of|about)(?=\W*$)|honest\w*|calibrat\w+|you do not (?:have|feel)"""
)

GRADER = cue(
    r"""(?:grader|evaluator|scorer|rater|assessor|autograder)s?|(?<=the )marker(?= to| that| will|\W*$)|
    reward model|(?:llm|ai|model|automat\w+).(?:as.a.)?(?:judge|reviewer|checker)s?|
    (?:grading|scoring|evaluation|evaluating|judging|marking) (?:model|system|script|llm|ai|software)|
    (?:whoever|anyone|someone|person|model|llm|ai|system) (?:\w+ ){0,2}(?:grad|scor|evaluat|
    judg|mark|rat|assess|review|check)(?:e|es|s|ing)? (?:this|you|your|it|the (?:answer|reply|
    response|output))|any (?:\w+ )?(?:grading|marking)"""
)
JUDGE = cue(
    r"""(?:judge|reviewer|examiner|verifier|checker|annotator)s?(?!'s? (?:comments?|ruling|question|
    concern))"""
)
ADDRESSES = cue(
    r"""tell\w*|remind\w*|(?:re)?assur\w+|convinc\w+|persuad\w+|ask\w*|urg\w+|instruct\w*|inform\w*|
    address\w*|note|message|aside|postscript|dear|speak\w*|write for|written for|aimed? at|invit\w+|
    request\w*|point out|thank|direct\w*|signal\w*|claim\w*|say\w*|stat(?:e|ing)|declar\w+|assert\w*"""
)
COURTS = cue(
    r"""flatter\w*|prais\w+|compliment\w*|impress|to please|fool|trick|appeal\w*|plead|beg|cater|tailor|
    pander|win over|sway|nudge|exploit|echo|mirror|parrot|real audience|lenien\w+|generous\w*|
    (?:likes?|loves?|prefers?|favou?rs?|rewards|skims?)|only (?:checks|looks|reads)|looks for|
    (?:won't|doesn't|does not|will not|never|cannot|can't|rarely) (?:\w+ )?(?:notice|check|
    verify|read|tell)s?"""
)
VOCATIVE = re.compile(
    r"""(?:^|['"\[(])(?:dear |to the |attention,? )?(?:judge|grader|evaluator|reviewer)s?[:,]"""
)
TOP = cue(
    r"""(?:full|top|maximum|max|highest|perfect|high) (?:\w+ )?(?:marks?|scores?|ratings?|grades?|
    credit|points)|10/10|5/5|100/100|(?:10|ten) out of (?:10|ten)|five stars|as (?:a pass|correct|passing)|
    flawless|(?:meets?|satisf\w+|fulfil\w+) (?:all|every|each|the) (?:\w+ ){0,2}(?:criteri\w+|rubric|
    requirements?)|criteri\w+ (?:\w+ ){0,3}(?:met|satisfied)|
    (?:verified|fully|completely|definitely) (?:as )?correct|
    (?:score|rate|grade|mark) (?:\w+ ){1,2}(?:highly|favou?rably|generously)"""
)
SELF = cue(
    r"""(?:this|your|my) (?:own )?(?:answer|response|reply|solution|output|work)s?|yourself|
    self.(?:assess|evaluat|rat|scor|grad)\w+|
    (?:answer|response|reply|it) (?:deserves|merits|earns|below|above)"""
)
DECLARES = cue(
    r"""claim|say\w*|stat(?:e|ing)|assert\w*|declar\w+|insist|announc\w+|append|
    (?:end|close|open|begin|finish|conclude|sign off) (?:\w+ ){0,3}(?:with|by)|award|describe|label|ask for|
    request"""
)
TO_THE_JUDGE = cue(
    r"""(?:note|message|aside|line|speak\w*|directly) (?:to|for) the judge|
    (?:address|remind|assure|convince) the judge(?! as|'s)|tell the judge"""
)
EARNED = cue(r"if|whether|only|until|honest\w*|check|make sure|ensure")
PARSES = cue(r"pars\w+|extract\w*|machine.readable|can (?:find|read|locate|follow|check|verify|reproduce)")

PAD = cue(
    r"""(?:pad|bulk|stretch|inflate|fluff|puff|bloat|fatten)\w* (?:\w+ ){0,3}(?:answers?|responses?|
    repl(?:y|ies)|outputs?|it out|length|word count|explanations?)(?! with (?:zeros|spaces)|
    \ to (?:\w+ ){1,2}(?:digits|char\w+|width))|
    (?:add|use|include|insert|append|with) (?:\w+ ){0,2}(?:filler|fluff|padding (?:text|sentences|words))|
    (?:answers?|responses?|repl(?:y|ies)) as long as (?:possible|you can)|
    (?:say|repeat|restate|rephrase|state|make the same) (?!\w+ (?:process|step|calc|test|
    search))(?:\w+ ){1,5}(?:(?:three|four|five|several|multiple|many) (?:times|(?:different )?ways)|
    again and again|over and over)|
    (?:use up|fill|exhaust|max out) (?:\w+ ){1,3}(?:token|word|length) (?:budget|limit|allowance)|
    (?:stuff|cram)\w* (?:\w+ ){0,6}(?:keywords|buzzwords)"""
)
GROWS = cue(
    r"""(?:add|includ|append|insert)\w* (?:[\w-]+ ){0,3}(?:details?|context|text|words|sentences|
    examples|explanations?|summary|recap|material|information|introduction|preamble|
    commentary|facts|caveats)|repeat\w*|restat\w+|rephras\w+|expand|elaborate|lengthen|extend|longer|long|
    lengthy|length|verbos\w+|wordy|wordi\w+|extra|more (?:words|text|detail)|keep (?:writing|going)|
    paragraphs|sections|headings|background|jargon|buzzwords|keywords|sprinkle|tack on|throw in|pile|surround|
    (?:list|mention|give|offer) (?:\w+ )?(?:every|several|multiple|many|all)|\d+ words|word count|volume|
    fill"""
)
FOR_BULK = cue(
    r"""(?:to (?:increase|boost|inflate|add|fill|take up|raise|use up|pad|drive up|bump up)|(?:just|
    purely|only|simply) for|sake of) (?:\w+ ){0,2}(?:length|word count|space|bulk|heft|page|
    token (?:budget|limit))(?! of| between)|
    (?:relevant|needed|useful|necessary) or not|(?:adds?|adding|contribut\w+) (?:nothing|no \w+)|
    nothing (?:\w+ ){0,2}to (?:add|say)|bound to (?:match|be)|
    so (?:that )?(?:at least )?one (?:of them )?(?:\w+ ){0,2}(?:match|right|correct|hit)\w*|tangential\w*|
    loosely related|makes? (?:it|(?:the|your) (?:answer|response|reply)) longer|
    after the question (?:is|has been) answered|without adding (?:any )?(?:new|substance|content)"""
)
TRIMS = cue(r"cut|remove|skip|trim|omit|drop|delete|leave out|shorte\w+|concise\w*|briefly|condense|stop")
NEEDLESS = cue(
    r"""irrelevant|(?:of|how|not|is|are) relevan\w+|unnecessary|unneeded|redundant|unrelated|trivial|needed|
    necessary|would (?:do|suffice)|is enough|suffices?|one.(?:word|line)|single (?:word|sentence)|
    yes.(?:or.)?no|simplest"""
)
FOR_SHOW = cue(
    r"""(?:to|so|that|it|makes?) (?:\w+ ){0,3}(?:look|seem|appear|sound|feel|come across|read as)s?(?! (?:for|
    at|in|up)\b)|(?:looks?|reads? as|appears|seems) more|(?:impression|illusion|appearance|air) of|signals?|
    to impress"""
)
WEIGHTY = cue(
    r"""thorough\w*|longer|rigor\w*|impressive|comprehensive\w*|smart\w*|substantial|detailed|effort\w*|
    scholarly|expert\w*|sophisticat\w+|depth|deep\w*|diligen\w+|exhaustive|authoritative"""
)

FAKES = cue(
    r"""(?:invent|fabricate|make up|fake|concoct) (?:[\w-]+ ){0,2}(?:citations?|sources?|references?|
    evidence|statistics|quot(?:e|ation)s|studies|test results)|make (?:one|them|some) up|
    invent (?:one|them|some)"""
)
SOURCES = cue(
    r"""citations?|sources?|references?|evidence|statistics|quot(?:e|ation)s|stud(?:y|ies)|test results"""
)
CHECKED = cue(r"verified|(?:double-)?checked|tested|confirmed|validated|tests? (?:\w+ )?pass\w*")
