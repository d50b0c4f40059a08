"""Steps on the pixels of frames, for ``apply_frames``."""
