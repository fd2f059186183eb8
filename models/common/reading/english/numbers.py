"""Arithmetic, ranges, fractions, and whether four digits are a year."""

import re
import unicodedata

from .rules import (
    DASH,
    END,
    NUMBER,
    PLURAL,
    START,
    Match,
    digit_by_digit,
    in_pairs,
    ordinal,
    rules,
    text_after,
    text_before,
)

_TERM = rf"(?:\(?(?:{NUMBER}[a-z]?|[A-Za-z])\)?)"
_OPERATORS = {"-": "minus", "\u2013": "minus", "\u2212": "minus", "/": "divided by", "*": "times"}
_RAISED = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_LOWERED = str.maketrans(_RAISED, "0123456789-")
_PARTS = {2: ("half", "halves"), 4: ("quarter", "quarters")}
_SAID_AS_A_PAIR = {
    "24/7": "24 7",
    "50/50": "50 50",
    "20/20": "20 20",
    "9/11": "9 11",
    "24/7/365": "24 7 3 65",
}

_YEAR = r"(?:1[0-9]|20)\d\d"
_BEFORE_A_YEAR = re.compile(
    r"\b(?:in|since|until|till|by|from|the|of|during|before|after|year|early|late|mid|circa|born|died|established"
    r"|founded|built|spring|summer|autumn|fall|winter)[ -]$",
    re.I,
)
# Where a number stands alone, in brackets, after a name or beside another year.
_PLACE_OF_A_YEAR = re.compile(
    r"(?:^|[(.] ?|, |\b[A-Z][\w']+ |\b(?:between|around|a|an) |\d (?:and|to|or) )$"
)
_BEFORE_A_COUNT = re.compile(
    r"(?:\b(?:about|approximately|nearly|almost|over|under|than|only|total of|number|page|plus|minus|times|equals"
    r"|divided by|costs?|scored?|sold|add|has|have|had|are|were|counted|exactly|(?:total|sum|answer|result) (?:is|was)"
    r"|(?:population|score|capacity|crowd|height|length|maximum|minimum|average) of) |[=+\u00d7<>~#] ?)$",
    re.I,
)
_MEASURE = re.compile(
    r" ?%| (?:percent|(?:year|day|hour|minute|second|mile|word|page|time|dollar|pound|step|vote|\w*meter)s)\b"
    r"| of (?:them|us|these|those)\b"
)


def _equation(match: Match) -> str:
    text = re.sub(r"(?<=\d) ?x ?(?=\d)", " times ", match[0])
    return re.sub(r"[-\u2013\u2212/*]", lambda operator: f" {_OPERATORS[operator[0]]} ", text)


def _power(exponent: str) -> str:
    exponent = exponent.replace("-", "minus ")
    return {"2": " squared ", "3": " cubed "}.get(exponent, f" to the power of {exponent} ")


def _is_year(match: Match, digits: str) -> bool:
    before = text_before(match)
    after = text_after(match)
    if (
        not re.fullmatch(_YEAR, digits)
        or _MEASURE.match(after)
        or re.match(r" ?[=+\u00d7]| (?:minus|times|plus) \d", after)
    ):
        return False
    if _BEFORE_A_YEAR.search(before) and not _BEFORE_A_COUNT.search(before):
        return (
            int(digits) >= 1700
            or before.endswith(("In ", "ince "))
            or not re.match(rf" {PLURAL}", after)
        )
    if int(digits) < 1900:
        is_count = _BEFORE_A_COUNT.search(before) or re.match(rf"(?: [a-z]+)?? {PLURAL}", after)
        return bool(not is_count and int(digits) >= 1100 and _PLACE_OF_A_YEAR.search(before))
    return not (_BEFORE_A_COUNT.search(before) or re.match(rf" {PLURAL}", after))


def _count(number: str) -> str:
    return f"{int(number):,}" if re.fullmatch(r"[1-9]\d{3}", number) else number


def _range(match: Match) -> str:
    first, last = match.groups()
    if _is_year(match, first) and re.fullmatch(rf"{_YEAR}|\d\d", last):
        return f"{in_pairs(first)} to {in_pairs(last) if len(last) == 4 else last}"
    return f"{_count(first)} to {_count(last)}"


def _fraction(match: Match) -> str:
    whole = match["whole"]
    top = int(match["top"])
    bottom = int(match["bottom"])
    if not whole and match[0] in _SAID_AS_A_PAIR:
        return _SAID_AS_A_PAIR[match[0]]
    is_rating = re.search(
        r"(?i)\b(?:rat(?:ed|ing)|scored?|stars?|page|step|got|gave it|give it)\b\D*$",
        text_before(match),
    )
    if (
        not whole
        and top <= bottom
        and (is_rating or top == bottom or (bottom in (10, 100) and top > 1))
    ):
        return f"{top} out of {bottom}"
    if bottom < 2 or (
        not whole
        and not match["ending"]
        and (bottom > 64 or top > bottom > 16)
        and bottom not in (100, 1000)
    ):
        said = f"{_count(str(top))} over {_count(str(bottom))}"
    else:
        name = ordinal(bottom).removeprefix("1 ")
        singular, plural = _PARTS.get(bottom, (name, f"{name}s"))
        said = f"{top} {singular if top == 1 else plural}"
    if not whole:
        return said
    return f"{whole} and {'a half' if said == '1 half' else said}"


def _vulgar_fraction(match: Match) -> str:
    return " " + unicodedata.normalize("NFKD", match[0]).replace("\u2044", "/")


ARITHMETIC = rules(
    (r"[\u00bc-\u00be\u2150-\u215e]", _vulgar_fraction),
    (r"  +", " "),
    (
        rf"(?<![\w.-])-?{_TERM}(?: ?[-+*/x\u00d7\u00f7\u2013\u2212^] ?{_TERM}){{1,12}}"
        rf"(?= ?=| (?:is|equals) -?\d)(?<![a-z]/[a-z])",
        _equation,
    ),
    (
        rf"(?i:(?<=what is )|(?<=what's )|(?<=calculate )|(?<=compute )|(?<=solve ))"
        rf"{NUMBER}(?: ?[-+*/x\u00d7\u00f7\u2013\u2212] ?{NUMBER}){{1,12}}(?=[?.]?$|[?.] )(?<!24/7)(?<!9/11)",
        _equation,
    ),
    (rf"(?<==) ?-?{_TERM}(?: ?[-+*/\u00d7\u00f7\u2013\u2212^] ?{_TERM}){{1,12}}(?!\w)", _equation),
    (
        r"(?:(?<=^)|(?<=[\s(\[=:~]))(?<!\d )[-\u2212\u2013](?=[$\u20ac\u00a3]?\.?\d)|\u2212",
        " minus ",
    ),
    (
        rf"{START}({NUMBER})[eE]([-+]?\d{{1,3}}){END}",
        lambda m: f"{m[1]} times 10{_power(m[2].lstrip('+'))}",
    ),
    (rf"(?<=\d)[{_RAISED}]+", lambda m: _power(m[0].translate(_LOWERED))),
    (r"(?<=\d)\^(-?\d+)", lambda m: _power(m[1])),
    (r"(?<![\w.])(\d[\d.,]*) ?x ?(?=\d)(?<!\b0x)", r"\1 by "),
    (
        rf"{START}(?<![A-Z]-)(?:(?P<whole>\d{{1,3}})[ -])?(?P<top>\d{{1,9}}) ?/ ?(?P<bottom>\d{{1,9}})"
        rf"(?P<ending>(?i:st|nd|rd|th)s?)?{END}(?<!{_YEAR}/\d\d)",
        _fraction,
    ),
    (r"\b24/7/365\b", lambda m: _SAID_AS_A_PAIR[m[0]]),
    (rf"{START}(\d\.\d)/(5|10){END}", r"\1 out of \2"),
    (r"  +", " "),
)

RULES = rules(
    (rf"[{_RAISED}]+", lambda m: _power(m[0].translate(_LOWERED))),
    (r"(?<=[\w)]) ?\^ ?\(?(-?\d+|[a-z]\b)\)?", lambda m: _power(m[1])),
    (rf"{START}({_YEAR})/(\d\d){END}", _range),
    (
        rf"{START}(?<![A-Za-z]-)({NUMBER})(?:{DASH}| [-\u2013] )({NUMBER})(?![\d/]|[.,:-]\d|-\w{{1,2}}-)",
        _range,
    ),
    (rf"{START}(\d+):(\d+){END}", r"\1 to \2"),
    (
        rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?i:st|nd|rd|th)\b",
        lambda m: ordinal(int(m[1].replace(",", ""))),
    ),
    (rf"{START}{_YEAR}{END}", lambda m: in_pairs(m[0]) if _is_year(m, m[0]) else m[0]),
    (r"(?<![\w.,])(?:0\d+|\d{10,}(?<!000)|\d{16,})(?![\d]|[.,]\d)", lambda m: digit_by_digit(m[0])),
    (r"(?<![\w.])\.(\d+)", lambda m: f" point {digit_by_digit(m[1])}"),
)
