"""A file for each command. Heavy modules are imported only when it runs, so ``--help`` is quick."""
