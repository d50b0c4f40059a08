"""Saving, drawing and summarising a result."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import trainmap as tm

from ..functors.runtime.arrays import Array
from ..plotting import figures
from ..results.table import is_for_combining
from . import display
from .errors import Failure
from .invocation import Invocation
from .logs import log
from .shared_flags import Saving

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

# JSON lists the values of a variable up to this size. The file has them all.
_MOST_VALUES = 1000
_BLOCK = 1 << 22


def deliver(
    command: Saving,
    call: Invocation,
    result: tm.Result,
    draw: Callable[[tm.Result, Figure], object],
    headline: str | None = None,
    facts: Mapping[str, object] = {},
    table: str | None = None,
) -> display.Answer:
    """The result is saved first, so that a picture that fails costs nothing.

    `table` names the dataset that goes into a ``.csv`` file, if there are others beside it.
    """
    for dataset in result.values():
        dataset.attrs["command"] = call.line
    log.info("%s", result.report)
    if command.output is not None:
        _save(command, call, command.output, result, table)
    if command.plot is not None:
        try:
            with figures.new_figure(f"{command.name}: {command.title}") as figure:
                draw(result, figure)
                with call.outputs.writing(command.plot) as overwrite:
                    figures.save(figure, command.plot, overwrite, made_by=call.line)
        except Exception as error:
            if command.output is not None:
                error.add_note(f"The plot failed, but {command.output} is saved.")
            raise
    datasets = {
        name: {key: _summary(array) for key, array in dataset.variables.items()}
        for name, dataset in result.items()
    }
    rows = [
        _row(f"{name}/{key}", datasets[name][key])
        for name, dataset in result.items()
        for key in dataset.data_vars
        if not is_for_combining(dataset, key)
    ]
    written = [path for flag, path in command.files("output") if flag != "--checkpoint"]
    lines = [
        display.table(("variable", "shape", "min", "mean", "max", "units"), rows, "<<>>>"),
        "",
        repr(result.report),
        *([] if headline is None else [headline]),
        *([f"wrote {', '.join(written)}"] if written else []),
        *(["Pass --output FILE to save the result."] if command.output is None else []),
    ]
    report = dataclasses.asdict(result.report) | {"throughput": result.report.throughput}
    document = {"command": command.name, "output": command.output, "plot": command.plot, **facts}
    return display.Answer(document | {"result": datasets, "report": report}, "\n".join(lines))


def _save(
    command: Saving, call: Invocation, path: str, result: tm.Result, table: str | None
) -> None:
    saved = result
    if command.writes_table and table is not None:
        saved = tm.Result({table: result[table]}, result.report)
    try:
        with call.outputs.writing(path) as overwrite:
            saved.save(path, overwrite=overwrite)
    except ValueError as error:
        if command.writes_table:  # Only the result shows that it is no table, and it took work.
            other = f"{os.path.splitext(path)[0]}.h5"
            with contextlib.suppress(OSError, Failure):
                call.outputs.claim("the result", other)
                result.save(other)
                error.add_note(f"It is now saved as {other}.")
        raise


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
