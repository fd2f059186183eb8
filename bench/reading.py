"""How the voice model reads public English text-normalisation cases.

    python -m bench.reading FOLDER tests|tuning|held-out

FOLDER is a checkout of NVIDIA/NeMo-text-processing. A case passes if its phonemes are those of a
reference reading. The others are printed to be judged, since most texts can be read in several
ways.
"""

import argparse
import difflib
import json
import random
import re
from collections import deque
from pathlib import Path

from piper.phonemize_espeak import EspeakPhonemizer

from streamflow.chunk_policies.chunker import END, Chunker
from streamflow_models.common.reading import Passages
from streamflow_models.common.reading.markup import MarkupFilter
from streamflow_models.voice.phonemes import Phonemiser
from streamflow_models.voice.piper_voice import PiperVoices, VoiceConfig

SAMPLE = 300
ESPEAK = EspeakPhonemizer()


def unit_tests(folder):
    """NeMo's own tests, but for those of punctuation and of its search through readings.

    Punctuation is not spoken.
    """
    for path in sorted(folder.glob("tests/nemo_text_processing/en/data_text_normalization/*.txt")):
        if "punctuation" not in path.name and "audio" not in path.name:
            yield from (
                line.split("~")[:2] for line in path.read_text().splitlines() if "~" in line
            )


def sentences(folder, part):
    """One of two separate samples of Google's Wikipedia sentences that need normalising."""
    rows = map(json.loads, (folder / "data/GoogleTN.json").read_text().splitlines())
    cases = [(row["text"], row["gt_normalized"]) for row in rows]
    cases = [
        case
        for case in cases
        if re.findall(r"\w+", case[0].lower()) != re.findall(r"\w+", case[1].lower())
    ]
    random.Random(0).shuffle(cases)
    sample = cases[:SAMPLE] if part == "tuning" else cases[-SAMPLE:]
    # The data has a space on each side of every mark.
    return [
        [re.sub(r" (?=[,.;:!?)](?: |$)|'s\b)|(?<=\() ", "", text) for text in case]
        for case in sample
    ]


def read(phonemiser, text):
    """The words that the `speak` task gives espeak-ng."""
    markup = MarkupFilter()
    characters = markup.add(text)
    while not markup.finished:
        characters += markup.flush(256)
    chunker = Chunker(Passages(shortest=80), "flatten")
    arrived = deque([characters, END])
    return " ".join(
        phonemiser.words(passage) for passage, _ in iter(lambda: chunker.pull(arrived), END)
    )


def sounds(text):
    """Each word's phonemes, without stress or punctuation."""
    phonemes = " ".join(map("".join, ESPEAK.phonemize("en-us", text)))
    return re.sub(r"[^\w ]|[\u02c8\u02cc]", "", phonemes).replace("\u1d7b", "\u026a").split()


def differences(ours, theirs):
    found = []
    for _, start, stop, their_start, their_stop in difflib.SequenceMatcher(
        None, ours, theirs
    ).get_opcodes():
        if "".join(ours[start:stop]) != "".join(theirs[their_start:their_stop]):
            found.append(
                f"{' '.join(ours[start:stop])} / {' '.join(theirs[their_start:their_stop])}"
            )
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=["tests", "tuning", "held-out"])
    options = parser.parse_args()
    if options.part == "tests":
        cases = list(unit_tests(options.folder))
    else:
        cases = sentences(options.folder, options.part)
    phonemiser = Phonemiser(
        VoiceConfig(PiperVoices().fetch("en_US-ljspeech-medium", weights=False))
    )
    passed = 0
    for number, (written, reference) in enumerate(cases):
        words = read(phonemiser, written)
        if found := differences(sounds(words), sounds(reference)):
            print(f"{number}: {written} => {words} [{'; '.join(found)}]")
        else:
            passed += 1
    print(f"{passed} of {len(cases)} have the reference's phonemes.")


if __name__ == "__main__":
    main()
