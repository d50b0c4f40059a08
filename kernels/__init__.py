"""Detector analyses."""
