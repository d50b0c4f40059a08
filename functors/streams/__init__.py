"""Trains that come one after another."""
