"""Steps that choose, join and compute fields."""
