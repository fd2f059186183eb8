"""What a transcript says about whose turn it is. The word lists are English."""

import re

# A transcriber writes a cough in brackets, or makes "you" of it.
_NOISES = r"\[.*?\]|\(.*?\)|\*.*?\*|[mh]+|(?:[aeu]+[hm]+)+|hu+h|uh-?huh|hum+|erm?|ugh|ahem|cough|you|[\u55ef\u5443]+"
_ASSENTS = r"yeah|yep|yup|ok|okay|right|alright|sure|oh|wow|i see"
_THANKS = r"got it|thanks|thank you"
_DANGLING = r"and|or|but|so|because|if|the|a|an|my|of|to|with|um+|uh+|erm?"
_MAX_MURMUR_LENGTH = 80


def _only(words: str, text: str) -> bool:
    return len(text) <= _MAX_MURMUR_LENGTH and not re.search(
        r"\w", re.sub(rf"(?<!\w)(?:{words})(?!\w)", "", text.lower())
    )


def is_murmur(text: str) -> bool:
    """A listener says such things without wanting the speaker to stop."""
    return _only(f"{_ASSENTS}|{_NOISES}", text)


def may_be_murmur(text: str) -> bool:
    """Thanks can also mean that the listener has heard enough."""
    return _only(f"{_THANKS}|{_ASSENTS}|{_NOISES}", text)


def sounds_unfinished(text: str) -> bool:
    return bool(
        re.search(rf"(?:[,\u2026\uff0c-]|\.\.\.|\b(?:{_DANGLING})\.?)$", text[-16:], re.IGNORECASE)
    )
