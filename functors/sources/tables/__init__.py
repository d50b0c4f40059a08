"""Logbooks and other tables."""
