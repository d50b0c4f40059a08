"""Runs in the European XFEL format."""
