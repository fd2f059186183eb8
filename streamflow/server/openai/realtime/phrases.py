"""What a transcript says about whose turn it is. The word lists are English."""

import re

# A transcriber writes a cough in brackets, or makes "you" of it.
_NOISES = (
    r"\[.*?\]|\(.*?\)|\*.*?\*"
    r"|[mh]+|(?:[aeu]+[hm]+)+|hu+h|uh-?huh|hum+|erm?|ugh|ahem|cough|you|[\u55ef\u5443]+"
)
_ASSENTS = r"yeah|yep|yup|ok|okay|right|alright|sure|oh|wow|i see"
_THANKS = r"got it|thanks|thank you"
_DANGLING = r"and|or|but|so|because|if|the|a|an|my|of|to|with|um+|uh+|erm?"
_MAX_BACKCHANNEL_LENGTH = 80


def _consists_of(words: str, text: str) -> bool:
    if len(text) > _MAX_BACKCHANNEL_LENGTH:
        return False
    rest = re.sub(rf"(?<!\w)(?:{words})(?!\w)", "", text.lower())
    return not re.search(r"\w", rest)


def is_backchannel(text: str) -> bool:
    """Whether the text is only such words as "mm-hmm", which do not ask the speaker to stop."""
    return _consists_of(f"{_ASSENTS}|{_NOISES}", text)


def may_be_backchannel(text: str) -> bool:
    """Also counts thanks, although they can mean that the caller has had enough."""
    return _consists_of(f"{_THANKS}|{_ASSENTS}|{_NOISES}", text)


def sounds_unfinished(text: str) -> bool:
    ending = rf"(?:[,\u2026\uff0c-]|\.\.\.|\b(?:{_DANGLING})\.?)$"
    return bool(re.search(ending, text[-16:], re.IGNORECASE))
