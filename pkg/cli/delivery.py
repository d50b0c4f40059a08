"""Saving, drawing and summarising a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import trainmap as tm

from ..functors.runtime.arrays import Array
from .display import Answer, table
from .invocation import Invocation
from .logs import log

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

# JSON lists the values of a variable up to this size. The file has them all.
_MOST_VALUES = 1000
_BLOCK = 1 << 22


def deliver(
    call: Invocation,
    result: tm.Result,
    draw: Callable[[Figure], None],
    headline: str | None = None,
    **facts: object,
) -> Answer:
    """The result is saved first, so that a picture that fails costs nothing."""
    for dataset in result.values():
        dataset.attrs["command"] = call.line
    log.info("%s", result.report)
    if call.output is not None:
        result.save(call.output, overwrite=call.force)
    if call.plot is not None:
        from . import plots

        try:
            with plots.figure(call.plot, f"{call.command}: {call.title}") as figure:
                draw(figure)
        except Exception as error:
            if call.output is not None:
                error.add_note(f"The plot failed, but {call.output} is saved.")
            raise
    datasets = {
        name: {key: _summary(array) for key, array in dataset.variables.items()}
        for name, dataset in result.items()
    }
    rows = [
        _row(f"{name}/{key}", datasets[name][key])
        for name, dataset in result.items()
        for key in dataset.data_vars
        if not _is_for_combining(dataset, str(key))
    ]
    paths = (call.write, call.cxi, call.event_list, call.output, call.plot)
    written = [path for path in paths if path is not None]
    lines = [
        table(("variable", "shape", "min", "mean", "max", "units"), rows, "<<>>>"),
        "",
        repr(result.report),
        *([] if headline is None else [headline]),
        *([f"wrote {', '.join(written)}"] if written else []),
        *(["Pass --output FILE to save the result."] if call.output is None else []),
    ]
    report = dataclasses.asdict(result.report) | {"throughput": result.report.throughput}
    files = {"command": call.command, "output": call.output, "plot": call.plot}
    return Answer(files | facts | {"result": datasets, "report": report}, "\n".join(lines))


def _is_for_combining(dataset: xarray.Dataset, name: str) -> bool:
    """Whether a variable is one of the sums that a scan keeps, which would crowd the table."""
    sums = ("_numerator", "_denominator", "_slope", "_squares", "_residual")
    return dataset.attrs.get("reducer") == "scan" and name.endswith(sums)


def _summary(variable: xarray.Variable) -> dict[str, Any]:
    values = variable.values
    found = {
        "dims": variable.dims,
        "shape": values.shape,
        "dtype": str(values.dtype),
        "units": variable.attrs.get("units"),
    }
    if values.dtype.kind in "biuf":
        found |= _extremes(values)
    return found | ({"values": values} if values.size <= _MOST_VALUES else {})


def _extremes(values: Array) -> dict[str, Any]:
    """Of the finite values. A result may fill the memory, so it is taken in blocks."""
    lows, highs, total, count = [], [], 0.0, 0
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for block in np.nditer(values, flags, buffersize=_BLOCK):  # type: ignore[arg-type]
        part = np.asarray(block)
        part = part[np.isfinite(part)] if part.dtype.kind == "f" else part
        if part.size:
            lows.append(part.min())
            highs.append(part.max())
            total, count = total + float(part.sum(dtype=float)), count + part.size
    if not count:
        return dict.fromkeys(("min", "mean", "max"))
    return {"min": min(lows), "mean": total / count, "max": max(highs)}


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    sizes = zip(summary["dims"], summary["shape"], strict=True)
    numbers = [summary.get(key) for key in ("min", "mean", "max")]
    return [
        name,
        ", ".join(f"{dim} {size}" for dim, size in sizes),
        *("-" if x is None else f"{x:.6g}" if isinstance(x, float | np.floating) else str(x)
          for x in numbers),
        summary["units"] or "",
    ]  # fmt: skip
