"""Writing files so that a kill or a full disk loses nothing."""
