"""Whether the hot loops compile to vector instructions on this CPU."""

import re

import numpy as np

from trainmap.functors.runtime import jit
from trainmap.kernels.steps import gain_loops, gain_tables, lit
from trainmap.reducers import moments, selection, sums


def empty(dtype, axes=1):
    return np.empty((0,) * axes, dtype)


def correction():
    floats, bits = (gain_tables.ConstantTable(empty(dtype), 0, 0) for dtype in ("f4", "u4"))
    tables = gain_tables.GainTables(floats, floats, bits, floats)
    rules = gain_loops.GainRules(None, None, empty("f4"), np.uint32(1), empty(bool))
    raw, cells = empty("u2", 4), gain_loops.CellLookup(empty("f8"), empty("i8"))
    return raw, raw, 0, empty("f8"), empty("i8"), cells, tables, rules, empty("f4", 4)


def vectors():
    words, floats, wide, group = empty("u2", 2), empty("f4", 2), empty("i8", 2), empty("i8")
    counting = floats, empty("u4", 2), np.uint32(1), np.float32(1), False, group, group
    shifted = (empty("f8", 2),) * 4
    loops = {
        "integer sum": (sums._add_integers, wide, words, group),
        "float sum": (sums._add_floats, empty("f8", 2), wide, floats, group, None),
        "integer moments": (moments._add_exact, wide, wide, words, group),
        "float moments": (moments._add_shifted, shifted, wide, floats, group, empty("f8")),
        "median": (selection._count_below, words, empty("u2"), empty("u2")),
        "lit pixels": (lit._count, *counting),
        "correction": (gain_loops.correct_module, *correction()),
    }
    found = []
    for name, (loop, *arguments) in loops.items():
        fresh = jit._compile(loop.function, jit._Inputs(cacheable=False))  # A cache shows no code.
        fresh(*arguments)
        code = fresh.inspect_llvm(fresh.signatures[0])
        lanes = map(int, re.findall(r"= (?:f?add|f?cmp|fsub|or)\b[^<\n]*<(\d+) x ", code))
        found.append(f"{name} {max(lanes, default=1)}")
    yield "values in one vector operation of the compiled loops", ", ".join(found), "above 1"
