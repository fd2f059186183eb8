"""Removes what the speakers play from what the microphone records."""

import math
import statistics
from collections import deque

import numpy as np

from ..errors import StreamflowError
from ..media.audio import Audio, Samples

# Times are in frames of 10 ms, which is what WebRTC's canceller takes.
_FRAMES_PER_SECOND = 100
_MAX_DELAY_FRAMES = 50
_MAX_ECHO_FRAMES = 100
_SPARE_FRAMES = 2
_MIN_PEAKS = 20
_MAX_PEAKS = 200
_HANGOVER_FRAMES = 25
_AUDIBLE_LEVEL = 0.003
_ECHO_MARGIN = 2
_NOISE_MARGIN = 4
_RESIDUAL_ECHO_SHARE = 0.25
_NOISE_WINDOW_FRAMES = 500
_DUCK_AFTER_FRAMES = 4
_DUCK_FRAMES = 60
_DUCKED_GAIN = 0.1


class EchoCanceller:
    """Cancels echo with WebRTC's AEC3.

    Both devices must run without a break, so that the echo's delay stays the same.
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
        self._recorded = np.zeros(0, np.float32)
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
        """Returns the audio without echo. Less than a frame is kept for the next call."""
        self._recorded = np.concatenate([self._recorded, audio.samples])
        cleaned = [np.zeros(0, np.float32)]
        while len(self._recorded) >= self._frame:
            recorded, self._recorded = np.split(self._recorded, [self._frame])
            played = self._next_played()
            cancelled = self._processor.process(recorded, played)
            is_clear = self._gate.is_clear(_level(recorded), _level(played))
            echo = math.inf if is_clear else self._gate.echo
            self._ducker.update(_level(recorded), _level(cancelled), echo)
            cleaned.append(recorded if is_clear else cancelled)
        return Audio(np.concatenate(cleaned), self._rate)

    def _next_played(self) -> Samples:
        while self._arrived:
            self._played = np.concatenate([self._played, self._arrived.popleft()])
        frame, self._played = np.split(self._played, [self._frame])
        # The two devices' clocks drift apart. A backlog that lasts a second is dropped, or it would
        # grow until a sound came here after its echo.
        self._backlogs.append(len(self._played))
        if len(self._backlogs) == _FRAMES_PER_SECOND:
            lasting = min(self._backlogs)
            if lasting > _SPARE_FRAMES * self._frame:
                self._played = self._played[lasting:]
            self._backlogs.clear()
        return np.pad(frame, (0, self._frame - len(frame)))


class _LoudnessGate:
    """Tells when to skip cancelling: nothing is playing, or the microphone is louder than echo.

    AEC3 also mutes much of a person who talks over the speakers. It does so even where there is no
    echo, as with headphones, until it has had several seconds of that.
    """

    def __init__(self) -> None:
        self._recorded: deque[float] = deque(maxlen=_MAX_DELAY_FRAMES)
        self._played: deque[float] = deque([0.0] * _MAX_ECHO_FRAMES, maxlen=_MAX_ECHO_FRAMES)
        self._echo_peaks: deque[float] = deque(maxlen=_MAX_PEAKS)
        self._played_peaks: deque[float] = deque(maxlen=_MAX_PEAKS)
        self._open_for = 0
        self.echo = math.inf
        """The level that the echo reaches, once that is known."""

    def is_clear(self, recorded: float, played: float) -> bool:
        """Takes the levels of the next frame, and returns whether it needs no cancelling."""
        self._recorded.append(recorded)
        self._played.append(played)
        played_peak = max(self._played)
        if played_peak < _AUDIBLE_LEVEL:
            self._open_for = 0
            return True
        # That sound's echo has arrived by now.
        if self._played[-_MAX_DELAY_FRAMES] >= played_peak / 4:
            self._echo_peaks.append(max(self._recorded))
            self._played_peaks.append(played_peak)
        if len(self._echo_peaks) < _MIN_PEAKS:
            return False
        louder_than_usual = max(played_peak / statistics.median(self._played_peaks), 1)
        self.echo = statistics.median(self._echo_peaks) * louder_than_usual
        if recorded > _ECHO_MARGIN * self.echo:
            self._open_for = _HANGOVER_FRAMES
        else:
            self._open_for = max(self._open_for - 1, 0)
        return self._open_for > 0


class _Ducker:
    """Turns the speakers down while a person talks under a loud echo.

    AEC3 would let only scraps of that through.
    """

    def __init__(self) -> None:
        self._recorded: deque[float] = deque(maxlen=_NOISE_WINDOW_FRAMES)
        self._frames_of_voice = 0
        self._frames_left = 0

    @property
    def is_ducking(self) -> bool:
        return self._frames_left > 0

    def update(self, recorded: float, cancelled: float, echo: float) -> None:
        """Takes the next frame's level before and after cancelling, and the level of the echo."""
        self._recorded.append(recorded)
        is_voice = cancelled > max(_RESIDUAL_ECHO_SHARE * echo, _NOISE_MARGIN * min(self._recorded))
        self._frames_of_voice = self._frames_of_voice + 1 if is_voice else 0
        if self._frames_of_voice >= _DUCK_AFTER_FRAMES:
            self._frames_left = _DUCK_FRAMES
        else:
            self._frames_left -= 1


def _level(frame: Samples) -> float:
    return math.sqrt(float(np.mean(np.square(frame))))
