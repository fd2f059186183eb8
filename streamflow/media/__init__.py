"""Audio, images and video: decoding, filtering and encoding."""
