"""Places where shares run."""
