"""Dataflow steps: batches, repeats, shuffles, windows and streams."""
