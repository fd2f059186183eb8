import io

import av
import numpy as np


def encoded(samples, rate, container, codec):
    """A stereo file."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), format="fltp", layout="stereo")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
