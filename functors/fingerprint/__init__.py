"""Telling whether a job is the one that a checkpoint or cache was made for."""
