"""The planner of release 0.1.0, frozen.

A checkpoint of version 1 holds only a digest of its plan, so that plan has to be made again
exactly as it was. Nothing here may change what it decides.
"""
