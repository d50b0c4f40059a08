"""Calibration constants, and the layouts of raw data."""
