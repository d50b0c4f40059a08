"""Files that are committed whole: the chunk store and what it rests on."""
