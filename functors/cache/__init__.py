"""Keeping a source's trains, to replay them."""
