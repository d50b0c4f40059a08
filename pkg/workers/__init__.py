"""Running numbered tasks. It knows nothing of reducers."""
