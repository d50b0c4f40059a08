"""Where a detector's pixels lie, and the files that say so."""
