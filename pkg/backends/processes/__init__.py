"""The default back end: forked workers."""
