"""The format of the chunk store."""
