"""Taking what the speakers play out of what the microphone hears."""

import math
import statistics
from collections import deque

import numpy as np

from ..errors import StreamflowError
from ..media.audio import Audio, Samples

# Times are in frames of 10 ms, which is what WebRTC's canceller takes.
_FRAMES_PER_SECOND = 100
_MAX_DELAY_LENGTH = 50
_MAX_ECHO_LENGTH = 100
_SPARE_FRAMES = 2
_MIN_EVIDENCE = 20
_MAX_EVIDENCE = 200
_HANGOVER = 25
_AUDIBLE = 0.003
_ABOVE_THE_ECHO = 2
_ABOVE_THE_NOISE = 4
_ABOVE_WHAT_LEAKS = 0.25
_NOISE_MEMORY = 500
_DUCK_AFTER = 4
_DUCK_FOR = 60
_DUCKED_GAIN = 0.1


class EchoCanceller:
    """WebRTC's AEC3. Both devices must run without a break, so that the echo's delay stays the
    same.
    """

    def __init__(self, rate: int) -> None:
        try:
            from pywebrtc_audio import AudioProcessor
        except ImportError:
            advice = "Install streamflow-engine[voice], or pass --no-barge-in."
            raise StreamflowError(
                f"Cancelling echo needs the pywebrtc-audio package. {advice}"
            ) from None
        self._processor = AudioProcessor(rate, echo_cancellation=True)
        self._rate = rate
        self._frame = rate // _FRAMES_PER_SECOND
        self._arrived: deque[Samples] = deque()
        self._played = np.zeros(0, np.float32)
        self._heard = np.zeros(0, np.float32)
        self._backlogs: list[int] = []
        self._gate = _LoudnessGate()
        self._ducker = _Ducker()
        self._gain = 1.0

    def to_play(self, samples: Samples) -> Samples:
        """Every block passes through here on its way to the speakers, on their thread."""
        gain = _DUCKED_GAIN if self._ducker.is_ducking else 1.0
        samples = samples * np.linspace(self._gain, gain, len(samples), dtype=np.float32)
        self._gain = gain
        self._arrived.append(samples)
        return samples

    def clean(self, audio: Audio) -> Audio:
        """Less than a frame is kept for the next call."""
        self._heard = np.concatenate([self._heard, audio.samples])
        cleaned = [np.zeros(0, np.float32)]
        while len(self._heard) >= self._frame:
            heard, self._heard = np.split(self._heard, [self._frame])
            played = self._next_played()
            cancelled = self._processor.process(heard, played)
            is_clear = self._gate.is_clear(_level(heard), _level(played))
            self._ducker.follow(
                _level(heard), _level(cancelled), math.inf if is_clear else self._gate.echo
            )
            cleaned.append(heard if is_clear else cancelled)
        return Audio(np.concatenate(cleaned), self._rate)

    def _next_played(self) -> Samples:
        while self._arrived:
            self._played = np.concatenate([self._played, self._arrived.popleft()])
        frame, self._played = np.split(self._played, [self._frame])
        # A backlog that lasts a second would grow until the sound came here after its echo. Two
        # clocks never agree.
        self._backlogs.append(len(self._played))
        if len(self._backlogs) == _FRAMES_PER_SECOND:
            if (lasting := min(self._backlogs)) > _SPARE_FRAMES * self._frame:
                self._played = self._played[lasting:]
            self._backlogs.clear()
        return np.pad(frame, (0, self._frame - len(frame)))


class _LoudnessGate:
    """Tells when the microphone needs no cancelling: nothing is playing, or it is louder than the
    echo gets.

    AEC3 also mutes much of a person who talks over the speakers. It does so even where there is no
    echo, as with headphones, until it has heard several seconds of that.
    """

    def __init__(self) -> None:
        self._heard: deque[float] = deque(maxlen=_MAX_DELAY_LENGTH)
        self._played: deque[float] = deque([0.0] * _MAX_ECHO_LENGTH, maxlen=_MAX_ECHO_LENGTH)
        self._echo_peaks: deque[float] = deque(maxlen=_MAX_EVIDENCE)
        self._played_peaks: deque[float] = deque(maxlen=_MAX_EVIDENCE)
        self._open_for = 0
        self.echo = math.inf
        """The level that the echo reaches, once that is known."""

    def is_clear(self, heard: float, played: float) -> bool:
        """Given the levels of the next frame."""
        self._heard.append(heard)
        self._played.append(played)
        played_peak = max(self._played)
        if played_peak < _AUDIBLE:
            self._open_for = 0
            return True
        # That sound's echo has arrived by now.
        if self._played[-_MAX_DELAY_LENGTH] >= played_peak / 4:
            self._echo_peaks.append(max(self._heard))
            self._played_peaks.append(played_peak)
        if len(self._echo_peaks) < _MIN_EVIDENCE:
            return False
        louder_than_usual = max(played_peak / statistics.median(self._played_peaks), 1)
        self.echo = statistics.median(self._echo_peaks) * louder_than_usual
        self._open_for = (
            _HANGOVER if heard > _ABOVE_THE_ECHO * self.echo else max(self._open_for - 1, 0)
        )
        return self._open_for > 0


class _Ducker:
    """Turns the speakers down while a person talks under a loud echo.

    AEC3 would let only scraps of that through.
    """

    def __init__(self) -> None:
        self._heard: deque[float] = deque(maxlen=_NOISE_MEMORY)
        self._frames_of_voice = 0
        self._frames_left = 0

    @property
    def is_ducking(self) -> bool:
        return self._frames_left > 0

    def follow(self, heard: float, cancelled: float, echo: float) -> None:
        """Given the next frame's level before and after cancelling."""
        self._heard.append(heard)
        is_voice = cancelled > max(_ABOVE_WHAT_LEAKS * echo, _ABOVE_THE_NOISE * min(self._heard))
        self._frames_of_voice = self._frames_of_voice + 1 if is_voice else 0
        self._frames_left = (
            _DUCK_FOR if self._frames_of_voice >= _DUCK_AFTER else self._frames_left - 1
        )


def _level(frame: Samples) -> float:
    return math.sqrt(float(np.mean(np.square(frame))))
