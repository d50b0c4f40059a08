"""The reducer interface and the built-in reducers."""
