"""The outputs of the whole analyses, from the sums that their datasets keep.

An analysis finishes with these, and `tm.combine` pools its saved results with them.
"""
