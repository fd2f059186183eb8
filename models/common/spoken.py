"""Text as a person would read it out. It comes a clause at a time, so markup may open in one and close in another."""

import re
import unicodedata
from collections.abc import Callable

Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]


def _rules(*pairs: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    return [(re.compile(pattern, re.MULTILINE), replacement) for pattern, replacement in pairs]


def _applied(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


_MARKUP = _rules(
    (r"^[ \t]*(?:```|~~~).*$|^[ \t|:]*(?:[-=_*][ \t|:]*){3,}$", ""),  # fences, rules, and the line under a table's head
    (r"^[ \t]*(?:(?:#{1,6}|>+|[-*+\u2022]|\[[ xX]\])[ \t]+)+", ""),
    (r"\]\([^()\s]*\)|\[\^\w+\]|!?\[|\]", ""),
    (r"</?(?:br|p|li|div|tr|td)\b[^<>]*>", " "),
    (r"</?(?:a|b|i|u|s|em|strong|code|span|sub|sup|ul|ol|h[1-6])\b[^<>]*>|<(?=https?:)", ""),
    (r"\bhttps?://(?:www\.)?([\w.-]*\w)(?:[^\s>]*[\w/])?>?", r"\1"),
    (r"(?<=\d) ?\* ?(?=\d)", " \u00d7 "),
    (r"\\(?=[^\w\s])|[*`]+|~~|(?<!\w)_+|_+(?!\w)", ""),
    (r"_+", " "),
    (r"^[ \t]*\||\|[ \t]*$", ""),
    (r"[ \t]*\|[ \t]*", ", "),
)


def without_markup(text: str) -> str:
    """Markdown, HTML tags and emoji go. A link is read as its text, and an address as its host."""
    pictorial = (c for c in set(text) if c >= "\u2600" and (unicodedata.category(c) in ("So", "Sk") or c == "\ufe0f"))
    return _applied(_MARKUP, text.translate(dict.fromkeys(map(ord, pictorial))))


_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MONTH = "|".join(_MONTHS)
_CURRENCIES = {
    "$": ("dollar", "cent", "cents"),
    "\u20ac": ("euro", "cent", "cents"),
    "\u00a3": ("pound", "penny", "pence"),
}
_SCALES = {"k": "thousand", "K": "thousand", "m": "million", "M": "million", "B": "billion", "bn": "billion"}
_UNITS = {
    "km/h": "kilometer{} per hour",
    "mph": "mile{} per hour",
    "\u00b0C": "degree{} Celsius",
    "\u00b0F": "degree{} Fahrenheit",
    "km": "kilometer{}",
    "cm": "centimeter{}",
    "mm": "millimeter{}",
    "kg": "kilogram{}",
    "mg": "milligram{}",
    "ml": "milliliter{}",
    "ms": "millisecond{}",
    "lbs": "pound{}",
    "lb": "pound{}",
    "oz": "ounce{}",
    "min": "minute{}",
    "hrs": "hour{}",
    "KB": "kilobyte{}",
    "MB": "megabyte{}",
    "GB": "gigabyte{}",
    "TB": "terabyte{}",
    "GHz": "gigahertz",
    "Hz": "hertz",
}
_TITLES = {
    "Dr": "Doctor",
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Prof": "Professor",
    "Mt": "Mount",
    "St": "Saint",
}
_SHORT_FORMS = {"Jr": "Junior", "Sr": "Senior", "St": "Street", "Dr": "Drive", "Ave": "Avenue", "Ltd": "Limited"}
_SHORT_FORMS |= {"Inc": "Incorporated", "Fig": "Figure", "approx": "approximately", "vs": "versus"}
_SHORT_FORMS |= {"i.e": "that is", "e.g": "for example"}
_PARTS = {"2": "half", "3": "third", "4": "quarter", "5": "fifth", "8": "eighth"}
_DECADES = "hundreds tens twenties thirties forties fifties sixties seventies eighties nineties".split()  # noqa: SIM905
_START, _END = r"(?<![\w/:-])(?<!\d[.,])", r"(?![\w/]|[.,:-]\d)"  # of a number that is no part of a longer one


def _money(match: re.Match[str]) -> str:
    (unit, coin, coins), whole, part, scale = _CURRENCIES[match[1]], match[2], match[3], match[4] or match[5]
    if scale or (part and len(part) != 2):
        return f"{whole}{f'.{part}' if part else ''} {_SCALES.get(scale, scale or '')} {unit}s"
    cents = int(part or 0)
    amounts = [f"{whole} {unit}{'s' * (whole != '1')}"] * (whole != "0" or not cents)
    return " and ".join(amounts + [f"{cents} {coin if cents == 1 else coins}"] * bool(cents))


def _time(match: re.Match[str]) -> str:
    hour, minutes, half = int(match[1]), int(match[2]), match[3]
    rest = f" oh {minutes}" if 0 < minutes < 10 else f" {minutes}" if minutes else ""
    return f"{hour}{rest or ('' if half else ' hundred' if hour > 12 else ' o’clock')}{half or ''}"  # noqa: RUF001


def _year(match: re.Match[str]) -> str:
    century, rest = match[0][:2], int(match[0][2:])
    return f"{century} {'hundred' if not rest else f'oh {rest}' if rest < 10 else rest}"


def _ordinal(day: int) -> str:
    return f"{day}{'th' if day // 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(day % 10, 'th')}"


def _fraction(match: re.Match[str]) -> str:
    whole, top, bottom = match.groups()
    if top >= bottom:
        return match[0]
    return f"{f'{whole} and ' if whole else ''}{top} {_PARTS[bottom]}{'s' * (top != '1')}"


def _any_of(names: dict[str, str]) -> str:
    return "|".join(map(re.escape, names))


# Only what a phonemiser gets wrong: it reads plain numbers, decimals, ordinals and percentages well.
_ENGLISH = _rules(
    (rf"{_START}(\d{{4}})-(0[1-9]|1[0-2])-([0-3]\d){_END}", lambda m: f"{_MONTHS[int(m[2]) - 1]} {m[3]}, {m[1]}"),
    (
        r"\b(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?(?= \d)",
        lambda m: next(month for month in _MONTHS if month.startswith(m[1])),
    ),
    (rf"\b({_MONTH}) ([0-3]?\d){_END}", lambda m: f"{m[1]} {_ordinal(int(m[2]))}"),
    (
        rf"{_START}(?:(?:\+?1[ -])?(?:\(\d{{3}}\) ?|\d{{3}}-)\d{{3}}-\d{{4}}|\d{{3}}-(?!\d000)\d{{4}}){_END}",
        lambda m: ", ".join(" ".join(group) for group in re.findall(r"\d+", m[0])),
    ),
    (r"(?<![\w.,:-])(\D?\d[\d.,:]*)[-\u2013](?=[$\u20ac\u00a3]?\d[\d.,:]*(?![\d.,:-]*-\d))", r"\1 to "),
    (
        r"([$\u20ac\u00a3])(\d+(?:,\d{3})*)(?:\.(\d+))?(?: (thousand|[mb]illion|trillion)\b|(bn|[kKmMB])\b)?",
        _money,
    ),
    (r"(?<=\d) ?([apAP])(?:\.[mM]\.(?=,? [a-z]|,)|\.?[mM]\b)", lambda m: f" {m[1].upper()}-M"),
    (rf"{_START}([01]?\d|2[0-3]):([0-5]\d){_END}( [AP]-M)?", _time),
    (rf"{_START}(?:(\d+) )?([1-7])/([23458]){_END}", _fraction),
    (rf"{_START}(1[1-9]|20)?(\d)0s\b(?<!2000s)(?<=\d\d\d0s)", lambda m: f"{m[1]} {_DECADES[int(m[2])]}"),
    (rf"{_START}(?:1[1-9]\d\d|20[1-9]\d){_END}(?! ?(?:%|(?:{_any_of(_UNITS)})\b))", _year),
    (
        rf"(?<![\w.,])(\d[\d.,]*) ?({_any_of(_UNITS)})(?!\w)",
        lambda m: f"{m[1]} {_UNITS[m[2]].format('s' * (m[1] != '1'))}",
    ),
    (r"(?:\bNo\. ?|#)(?=\d)", "number "),
    (rf"\b({_any_of(_TITLES)})\.(?= [A-Z])", lambda m: _TITLES[m[1]]),
    (rf"\b({_any_of(_SHORT_FORMS)})\.(?!\w)", lambda m: _SHORT_FORMS[m[1]]),
    (r"\b([A-HJ-Z])\.(?= [A-Z])", r"\1"),  # an initial ends no sentence
)


def in_english_words(text: str) -> str:
    """Money, times, dates, years, ranges, fractions, units, telephone numbers and titles."""
    return _applied(_ENGLISH, text)
