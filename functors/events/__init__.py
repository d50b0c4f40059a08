"""Events: making them from frames, joining them, and the way back to frames."""
