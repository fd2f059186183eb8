"""Digits that name something: telephone numbers, addresses, versions and other codes."""

import re

from .rules import (
    END,
    PLURAL,
    START,
    Match,
    any_of,
    digit_by_digit,
    in_pairs,
    rules,
    table,
    text_after,
    text_before,
)

_STATES = table(
    """AL=Alabama; AK=Alaska; AZ=Arizona; AR=Arkansas; CA=California; CO=Colorado; CT=Connecticut; DE=Delaware;
    DC=D C; FL=Florida; GA=Georgia; HI=Hawaii; ID=Idaho; IL=Illinois; IN=Indiana; IA=Iowa; KS=Kansas; KY=Kentucky;
    LA=Louisiana; ME=Maine; MD=Maryland; MA=Massachusetts; MI=Michigan; MN=Minnesota; MS=Mississippi; MO=Missouri;
    MT=Montana; NE=Nebraska; NV=Nevada; NH=New Hampshire; NJ=New Jersey; NM=New Mexico; NY=New York;
    NC=North Carolina; ND=North Dakota; OH=Ohio; OK=Oklahoma; OR=Oregon; PA=Pennsylvania; RI=Rhode Island;
    SC=South Carolina; SD=South Dakota; TN=Tennessee; TX=Texas; UT=Utah; VT=Vermont; VA=Virginia; WA=Washington;
    WV=West Virginia; WI=Wisconsin; WY=Wyoming"""
)
_STREETS = table(
    """St=Street; Ave=Avenue; Av=Avenue; Rd=Road; Blvd=Boulevard; Dr=Drive; Ln=Lane; Ct=Court; Pl=Place; Sq=Square;
    Hwy=Highway; Pkwy=Parkway; Expy=Expressway; Fwy=Freeway; Ter=Terrace; Cir=Circle"""
)
_COMPASS = table(
    "N=North; S=South; E=East; W=West; NE=Northeast; NW=Northwest; SE=Southeast; SW=Southwest"
)
_STREET = rf"(?i:{any_of([*_STREETS, *_STREETS.values(), 'Way'])})"
_STREET_NAME = r"(?:[A-Z][a-z]+|\d+(?:st|nd|rd|th))"
_SENTENCE_OPENER = (
    r"(?:It|The|He|She|They|We|I|You|This|That|There|Then|But|And|A|In|If|Turn|Go|Take|Please)\b"
)
_BEFORE_A_NAME = r"(?:The|In|At|To|On|From|Visit|Ask|Call|See|Dear|Hello|Hi|Thanks|Meet|When|And|But|If|Is|Then|Today)"

_SAINTS = r"(?:Louis|Paul|Peter|Petersburg|John|James|George|Mary|Patrick|Helens|Lucie|Lawrence|Andrews?|Thomas)\b"
# These codes are also words, degrees or titles.
_PLAIN_STATES = [
    code
    for code in _STATES
    if code not in ("OK", "IN", "OR", "ME", "HI", "ID", "MD", "MA", "MS", "LA")
]

_CALLING = r"(?i:call(?:s|ed|ing)?|dial(?:s|l?ed|l?ing)?|phone|tel|telephone|fax|text|ring)"
_CODE_NAME = (
    r"(?i:zip|postcode|code|pin|otp|passcode|ext|extension|ending (?:in|with)|(?:account|serial|order|tracking|card"
    r"|phone|confirmation|reference|ticket|id)(?: number| no\.)?)"
)
_SOFTWARE = (
    r"(?i:v|version|release|python|ruby|java|node|php|perl|rust|go|cuda|ios|macos|android|windows|ubuntu|debian|linux"
    r"|django|pytorch|torch|numpy|kubernetes|gcc|clang|postgres|postgresql|typescript|react|section|figure|table"
    r"|node\.js|vue|angular|rails|laravel|swift|kotlin|scala|julia|perl|lua|dart|elixir|pandas|scipy|tensorflow|docker"
    r"|git|nginx|mysql|redis|chrome|firefox|gnome|kernel|minecraft|firmware|update|patch|chapter)"
)


def _in_groups(number: str) -> str:
    groups = re.findall(r"\d+", number)
    said = ", ".join(
        "eight hundred" if group == "800" else digit_by_digit(group) for group in groups
    )
    return f"plus {said}" if number.startswith("+") else said


def _local_number(match: Match) -> str:
    """555-0123 is a telephone number, but 500-1500 is a range."""
    first, second = match.groups()
    is_called = re.search(
        rf"\b(?:{_CALLING}|number)\b(?: me| us| is| at| on|[:.])* $", text_before(match)
    )
    is_counted = re.match(
        rf" ?(?:{PLURAL}|[A-Za-z]{{1,2}}[BWzgm]\b|(?:ms|m|g|km|kg|ft|rpm|kcal)\b)",
        text_after(match),
    )
    is_round = int(first) % 5 == 0 and int(second) % 5 == 0
    is_spanned = re.search(
        r"(?i)\b(?:between|from|ranges?|pages|pp\.|about|around|roughly|of|years) $",
        text_before(match),
    )
    is_range = is_counted or is_round or is_spanned or first[0] == "1"  # no exchange begins with 1
    if is_called or first == "555" or second[0] == "0" or not is_range:
        return _in_groups(match[0])
    return match[0]


def _street(match: Match) -> str:
    """After a name St. is a street, unless another name follows it."""
    name, short, stop = match.groups()
    following = text_after(match)
    opens_sentence = re.match(rf" {_SENTENCE_OPENER}", following)
    is_title = short in ("St", "Dr") and re.match(r" [A-Z][a-z]", following) and not opens_sentence
    has_number = re.search(r"\d(?: [A-Z]\w*\.?)* $", text_before(match)) or name[0].isdigit()
    if re.search(r"\b(?:on|onto|down|along|off) $", text_before(match)) and not re.match(
        f" {_SAINTS}", following
    ):
        is_title = False
        opens_sentence = re.match(r" [A-Z][a-z]", following)
    if (is_title and not has_number) or (short.islower() and not has_number):
        return match[0]
    ends_sentence = stop and (opens_sentence or not following.strip())
    return f"{name} {_STREETS[short.title()]}{'.' if ends_sentence else ''}"


def _dotted(match: Match) -> str:
    parts = [digit_by_digit(part) if len(part) > 2 else part for part in match[0].split(".")]
    return " dot ".join(parts)


def _version(digits: str) -> str:
    return " point ".join(digits.split("."))


def _web_address(match: Match) -> str:
    address = re.sub(r"\d{3,}", lambda digits: f" {digit_by_digit(digits[0])} ", match[0])
    # A country's two letters are spelt out.
    address = re.sub(
        r"(?<=\.)(?!co\b)[a-z]{2}(?=/|$|\.[a-z]{2}$)",
        lambda code: "-".join(code[0].upper()),
        address,
    )
    address = re.sub(r"(?<![A-Z])-", " dash ", address)
    for mark, word in {".": "dot", "/": "slash", "@": "at", ":": "colon"}.items():
        address = address.replace(mark, f" {word} ")
    return address


RULES = rules(
    (r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+(?:/[\w/-]*)?", _web_address),
    (
        r"(?<![\w.@-])(?:[\w-]+\.){1,6}(?:com|org|net|edu|gov|io|ai|dev|uk|de)(?:\.[a-z]{2})?\b(?:/[\w/.-]*\w)?",
        _web_address,
    ),
    (
        rf"{START}(?:\+?\d{{1,2}}[ .-]?)?(?:\(\d{{3}}\)[ -]?|\d{{3}}[.-])\d{{3}}[.-]\d{{4}}(?:-\d+)?{END}",
        lambda m: _in_groups(m[0]),
    ),
    (
        rf"(?<![\w+])\+\d{{1,3}}(?:[ -]\(?\d{{1,5}}\)?){{2,5}}{END}|(?<![\w+])\+\d{{10,14}}{END}",
        lambda m: _in_groups(m[0]),
    ),
    (
        rf"{START}(?:\d{{3}}-\d\d-\d{{4}}|\d{{4}}(?:[ -]\d{{4}}){{3}}|\d{{3}} \d{{3}} \d{{4}}"
        rf"|0\d{{2,4}}(?: \d{{3,6}}){{1,2}}){END}",
        lambda m: _in_groups(m[0]),
    ),
    (r"\b1-8\d\d-(?=[A-Z\d])", lambda m: f"{_in_groups(m[0])}, "),
    (rf"{START}(?<![$\u20ac\u00a3])(\d{{3}})-(\d{{4}}){END}", _local_number),
    (rf"\b({_CALLING}[:.]? )(\d{{3,}}){END}(?! {PLURAL})", lambda m: m[1] + digit_by_digit(m[2])),
    (r"\b(911|999|112)(?= (?:call|operator|dispatch|emergency))", lambda m: digit_by_digit(m[0])),
    (
        rf"{START}(?<![$\u20ac\u00a3#])(?<!Porsche )911{END}(?= or\b| is\b| if\b| line| right| now)",
        "nine one one",
    ),
    (
        rf"\b((?:nine|one|two|eight) or )(911|999|112|988){END}",
        lambda m: m[1] + digit_by_digit(m[2]),
    ),
    (
        r"\b(ISBN(?:-1[03])?|ISSN|OCLC|PMID):? (\d[\d-]{6,})",
        lambda m: f"{m[1]} {_in_groups(m[2])} ",
    ),
    (
        rf"\b({_CODE_NAME}(?: is|[:.])? #?)(\d{{3,}}(?:-\d{{4}})?){END}(?! {PLURAL})",
        lambda m: m[1].rstrip("#") + _in_groups(m[2]),
    ),
    (
        rf"\b({any_of(_STATES)}),? (\d{{5}}(?:-\d{{4}})?){END}",
        lambda m: f"{_STATES[m[1]]} {_in_groups(m[2])}",
    ),
    (
        rf"\b({any_of(_STATES.values())},? )(\d{{5}}(?:-\d{{4}})?){END}(?! {PLURAL})",
        lambda m: m[1] + _in_groups(m[2]),
    ),
    (rf"{START}\d{{5}}-\d{{4}}{END}", lambda m: _in_groups(m[0])),
    (  # after a town's name
        r"((?:, |\bin |\b[A-Z][a-z]+ )[A-Z][a-z]+,? )(\d{5})(?<!000)(?=$|[.,;)](?!\d))",
        lambda m: m[1] + digit_by_digit(m[2]),
    ),
    (
        rf"(\b[A-Z][a-z]+, )({any_of(_PLAIN_STATES)})(?=$|[.,;)]| [a-z])",
        lambda m: m[1] + _STATES[m[2]],
    ),
    (rf"(\b{_STREET}\.? )([NS][EW])\b", lambda m: m[1].replace(".", "") + _COMPASS[m[2]]),
    (
        rf"(?<=\d )({any_of(_COMPASS)})\.?(?=(?: {_STREET_NAME}){{1,3}} {_STREET}\b)",
        lambda m: _COMPASS[m[1]],
    ),
    (rf"{START}[1-9]\d{{2,3}}(?=(?: {_STREET_NAME}){{1,4}} {_STREET}\b)", lambda m: in_pairs(m[0])),
    (
        rf"\b(?!{_BEFORE_A_NAME} )({_STREET_NAME}) ({any_of([*_STREETS, *map(str.lower, _STREETS)])})\b(?!')(\.?)",
        _street,
    ),
    (
        rf"\b((?i:room|flight|suite|route|highway|box|apt\.?) )([1-9]\d{{2,3}}){END}",
        lambda m: m[1] + in_pairs(m[2]),
    ),
    (
        r"(\.\d{1,3}\.\d{1,3}|\blocalhost):(\d{2,5})\b",
        lambda m: f"{m[1]} port {digit_by_digit(m[2])}",
    ),
    (rf"{START}\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?!\w|\.\d)", _dotted),
    (r"\bv(\d+(?:\.\d+)+)", lambda m: f"version {_version(m[1])}"),
    (rf"\b({_SOFTWARE} )(\d+(?:\.\d+)+)(?![\d%]| ?(?:times|x)\b)", lambda m: m[1] + _version(m[2])),
    (r"(?<![\d.])\d+\.\d{1,2}\.\d{1,3}(?!\d|\.\d)", lambda m: _version(m[0])),
    (
        r"\b([A-Za-z]{1,4})(\d{4,})\b(?<!000)(?<![A-Z]{2}20\d\d)",
        lambda m: f"{m[1]} {digit_by_digit(m[2])}",
    ),
)
