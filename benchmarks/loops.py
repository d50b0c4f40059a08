"""Whether the hot loops compile to vector instructions on this CPU."""

import re

import numba
import numpy as np

from trainmap.kernels.steps import gain_loops, gain_tables, lit
from trainmap.reducers import moments, selection, sums


def rows(dtype):
    return np.empty((0, 0), dtype)


def row(dtype):
    return np.empty(0, dtype)


def correction():
    floats, bits = (gain_tables.ConstantTable(row(dtype), 0, 0) for dtype in ("f4", "u4"))
    tables = gain_tables.GainTables(floats, floats, bits, floats)
    rules = gain_loops.GainRules(None, None, row("f4"), np.uint32(1), row(bool))
    return (row("u2"),) * 4, 4, 0, 0, tables, rules, (row("f4"),) * 4


def vectors():
    words, floats, wide, group = rows("u2"), rows("f4"), rows("i8"), row("i8")
    tile, shifted = (0, 0, 0, 0), (rows("f8"),) * 4
    counting = floats, rows("u4"), np.uint32(1), np.float32(1), False, group, group, tile
    loops = {
        "integer sum": (sums._add_integers, wide, words, group, tile),
        "float sum": (sums._add_floats, rows("f8"), wide, floats, group, None, tile),
        "integer moments": (moments._add_exact, wide, wide, words, group, tile),
        "float moments": (moments._add_shifted, shifted, wide, floats, group, row("f8"), tile),
        "median": (selection._count_below, words, row("u2"), row("u2")),
        "lit pixels": (lit._count, *counting),
        "correction": (gain_loops._correct_in_one_stage, *correction()),
    }
    found = []
    for name, (loop, *arguments) in loops.items():
        fresh = numba.njit(error_model="numpy")(loop.__wrapped__)  # Cached code cannot be shown.
        fresh(*arguments)
        code = fresh.inspect_llvm(fresh.signatures[0])
        lanes = map(int, re.findall(r"= (?:f?add|f?cmp|fsub|or)\b[^<\n]*<(\d+) x ", code))
        found.append(f"{name} {max(lanes, default=1)}")
    yield "values in one vector operation of the compiled loops", ", ".join(found), "above 1"
