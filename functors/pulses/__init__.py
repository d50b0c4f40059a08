"""Pairing the rows of several sources by pulse."""
