"""Odd, joined and damaged files, through the loader that every route uses."""

import numpy as np
import pytest

from streamflow import Audio, RequestError

from .recordings import recording

FORMATS = [
    ("wav", "pcm_s16le"),
    ("aiff", "pcm_s16be"),
    ("flac", "flac"),
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("ipod", "aac"),
    ("ogg", "libopus"),
    ("ogg", "flac"),
    ("webm", "libopus"),
    ("mpegts", "aac"),
]


def tone(pitch, seconds, rate=48000, signs=(1,)):
    wave = 0.4 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)
    return np.outer(signs, wave).astype(np.float32)


def pitch_at(audio, seconds):
    """0 where it is silent."""
    tenth = audio.samples[int(seconds * audio.rate) :][: audio.rate // 10]
    return 10 * int(np.abs(np.fft.rfft(tenth)).argmax()) if tenth.std() > 0.1 else 0


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 0.8), (1, -1, 1, -1, 1, -1)])
def test_an_inverted_channel_does_not_cancel_the_others(signs):
    audio = Audio.read(recording([(0, tone(440, 1.5, signs=signs))], 48000, "wav", "pcm_s16le"))
    np.testing.assert_allclose(
        audio.samples, tone(440, 1.5)[0] * np.abs(signs).mean() * signs[0], atol=1e-4
    )


def test_a_channel_may_be_inverted_for_only_a_part():
    stretches = [
        (0, tone(440, 2, signs=(1, 1))),
        (2, tone(880, 2, signs=(1, -1))),
        (4, tone(660, 2, signs=(1, 1))),
    ]
    audio = Audio.read(recording(stretches, 48000, "flac", "flac"))
    assert [pitch_at(audio, time) for time in (1, 3, 5)] == [440, 880, 660]


@pytest.mark.parametrize(
    ("container", "codec"), [("flac", "flac"), ("wav", "pcm_s16le"), ("matroska", "flac")]
)
def test_tags_need_not_be_utf8(container, codec):
    file = recording([(0, tone(440, 1))], 48000, container, codec, title="Caf? au lait")
    assert b"Caf? au" in file
    assert pitch_at(Audio.read(file.replace(b"Caf? au", "Café au".encode("latin-1"))), 0.5) == 440


@pytest.mark.parametrize(
    ("rate", "signs"), [(48000, (1,)), (16000, (1, 1))], ids=["alike", "unlike"]
)
@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_joined_files_are_read_in_full(container, codec, rate, signs):
    first = recording([(0, tone(440, 2))], 48000, container, codec, title="One")
    second = recording([(0, tone(880, 2, rate, signs))], rate, container, codec, title="Two")
    for file, pitches in [
        (first + second, [440, 440, 880, 880]),
        (second + first, [880, 880, 440, 440]),
    ]:
        audio = Audio.read(file)
        assert audio.seconds == pytest.approx(4, abs=0.35)
        assert [pitch_at(audio, time) for time in (0.3, 1.7, 2.4, 3.7)] == pitches


@pytest.mark.parametrize(("container", "codec"), [each for each in FORMATS if each[0] != "ipod"])
def test_a_file_that_is_cut_off_or_damaged_gives_the_rest(container, codec):
    file = recording([(0, tone(440, 4)), (4, tone(880, 4))], 48000, container, codec)
    cut = Audio.read(file[: len(file) * 7 // 8 + 1])
    assert 5.9 < cut.seconds < 7.5
    assert pitch_at(cut, 5) == 880

    at = len(file) // 4
    damaged = Audio.read(file[:at] + np.random.default_rng(0).bytes(600) + file[at + 600 :])
    assert damaged.seconds == pytest.approx(8, abs=0.3)
    assert pitch_at(damaged, 7) == 880


@pytest.mark.parametrize(
    ("container", "codec"), [("webm", "libopus"), ("matroska", "pcm_s16le"), ("mpegts", "aac")]
)
def test_a_gap_in_the_timestamps_is_silence_and_counts_towards_the_limit(container, codec):
    file = recording([(0, tone(440, 2)), (20, tone(880, 2))], 48000, container, codec)
    audio = Audio.read(file)
    assert audio.seconds == pytest.approx(22, abs=0.1)
    assert [pitch_at(audio, time) for time in (1, 3, 19, 21)] == [440, 0, 0, 880]
    with pytest.raises(RequestError, match="longer than the limit of 10 seconds"):
        Audio.read(file, max_seconds=10)


def test_the_limits_cover_all_of_a_joined_file():
    file = recording([(0, tone(440, 0.1, 8000))], 8000, "wav", "pcm_s16le")
    assert Audio.read(file * 10, max_seconds=1).seconds == 1
    with pytest.raises(RequestError, match="longer than the limit of 1 seconds"):
        Audio.read(file * 11, max_seconds=1)
    with pytest.raises(RequestError, match="limit of 1000 files"):
        Audio.read(file * 1001)
