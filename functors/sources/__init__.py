"""One module for each kind of collection that can be mapped over."""
