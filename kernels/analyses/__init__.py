"""Whole analyses, each a composition of steps and reducers."""
