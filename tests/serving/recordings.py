import fractions
import io

import av
import numpy as np

from tests.helpers import ROOT

SPOKEN = {
    "What is the capital of France?": "france",
    "And what about Spain?": "spain",
    "Which city did you just name?": "city",
    "Please remind me to call my sister tomorrow morning.": "sister",
    "Wait, I have another question.": "wait",
    "No.": "no",
    "The capital of France is Paris. It lies on the river Seine, and millions of people visit it "
    "every year.": "paris",
}


def spoken(text):
    """A stored recording of the text, as Realtime's PCM. It is the same on every machine."""
    with av.open(ROOT / f"tests/data/speech/{SPOKEN[text]}.flac") as file:
        return b"".join(frame.to_ndarray().tobytes() for frame in file.decode(audio=0))


def encoded(samples, rate, container, codec):
    """A stereo file."""
    return recording([(0, np.stack([samples, samples]))], rate, container, codec)


def recording(stretches, rate, container, codec, title=None):
    """A file from stretches of sound, each a time in seconds and float32 samples as [channels,
    samples].
    """
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(stretches[0][1])]
    with av.open(file := io.BytesIO(), "w", container) as output:
        output.metadata.update({"title": title} if title else {})
        stream = output.add_stream(codec, rate=rate, layout=layout)
        for start, channels in stretches:
            for offset in range(0, channels.shape[1], rate // 50):
                piece = np.ascontiguousarray(channels[:, offset : offset + rate // 50])
                frame = av.AudioFrame.from_ndarray(piece, format="fltp", layout=layout)
                frame.sample_rate = rate
                frame.time_base = fractions.Fraction(1, rate)
                frame.pts = round(start * rate) + offset
                output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def tune(seconds, rate, seed=0):
    """Music: random notes of a scale, with overtones and vibrato, over a drum."""
    rng = np.random.default_rng(seed)
    time = np.arange(rate // 2) / rate
    notes = []
    for step in rng.choice([0, 2, 4, 5, 7, 9, 11, 12], int(2 * seconds)):
        phase = 2 * np.pi * 220 * 2 ** (step / 12) * time + np.sin(2 * np.pi * 6 * time)
        note = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 8)) * np.exp(
            -3 * time
        )
        notes.append(note + rng.normal(0, 0.5, len(time)) * np.exp(-40 * time))
    return (np.concatenate(notes) / 5).astype(np.float32)
