"""Checking a step against what it declares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from ..engine.call import Call
from ..functors.columns.align import beside
from ..functors.columns.column import Selection
from ..functors.columns.field import Name, Region, as_index, compose, whole
from ..functors.columns.masks import gaps_in, has_pixels
from ..functors.runtime.arrays import Array, concatenate
from ..functors.runtime.public import suggests_options
from ..functors.sources.adapters import trains
from ..functors.steps.frame_call import FrameCall, Output
from ..functors.steps.gaps import blanked
from ..functors.steps.outputs import Results, checked
from ..functors.steps.step import Step
from ..workers.options import Options
from .laws import difference_of

_LAWS = {
    "purity": "it changed its input, which other steps and reducers share. Write to tm.scratch",
    "repetition": "the same rows gave other bits. Keep nothing from one call to the next",
    "rows": "a row gave other bits alone, or in another order, than among the others. Work on "
    "each row by itself",
    "modules": "a module gave other bits alone than within the frame. Cut the step's tables in "
    "for_region, or set acts_on = 'frame'",
    "pixels": "a region gave other bits alone than within the frame. Cut the step's tables in "
    "for_region, or set acts_on = 'module' or 'frame'",
    "adding": "the sums over the modules differ from those of the whole frame. Return only sums "
    "and divide in after_adding, cut the tables in for_region, or set adds_up = False",
}
_MOST_ROWS = 64
_SHARE_PLANTED = 0.25


@suggests_options()
def check_step(step: Step, source: Any, *, rtol: float = 1e-6) -> dict[Name, str]:
    """Raise an ``AssertionError`` that names the law, if a step breaks one on this source.

    Every step must keep the laws of purity, repetition and rows. `Step.acts_on` adds those of
    modules and pixels, and `Step.adds_up` that of adding.

    Parameters
    ----------
    step
        The step, as it would be given to ``apply_frames``.
    source
        A small source whose first rows differ. Give it several modules if the step is to see any.
    rtol
        How far added floats may differ from the whole frame's, relative to an output's largest.

    Returns
    -------
    dict
        For each image that the step gives, whether it ``"passes on"`` the bad pixels, ``"changes"``
        which they are, or ``"drops"`` some of them.

    Examples
    --------
    >>> class Centred(tm.Step):
    ...     acts_on = "pixel"
    ...     def __call__(self, data):
    ...         return data - data.mean(axis=1, keepdims=True)
    >>> tm.testing.check_step(Centred(), np.arange(12.0).reshape(3, 4))
    Traceback (most recent call last):
    AssertionError: Centred breaks the law of pixels: ...
    """
    if not isinstance(step, Step):
        raise TypeError(f"check_step takes a tm.Step, not a {type(step).__name__}.")
    with Call(Options(backend="serial")) as call:
        before = trains(source)
        known = set(call.bind(before).columns.values())
        columns = call.bind(before.apply_frames(step)).columns.values()
        outputs = [each for each in columns if isinstance(each, Output) and each not in known]
        if not outputs:
            raise ValueError("check_step needs a source with rows, and a step that returns some.")
        # The step's own outputs come last, or have more steps behind them than any other.
        trial = _Trial(max((each.call for each in outputs), key=_steps_behind), step, rtol)
        trial.check_rows()
        if trial.call.adds_up:
            trial.check_adding()
        else:
            trial.check_regions()
        return trial.check_mask()


def _steps_behind(column: Any) -> int:
    return 1 + max(map(_steps_behind, column.inputs), default=0)


class _Trial:
    def __init__(self, call: FrameCall, step: Step, rtol: float) -> None:
        self.call, self._step, self._rtol = call, step, rtol
        self._frame = call.named[call.names[0]].field
        self._all = whole(self._frame.shape)
        self._trains = Selection(self._first_trains())
        self._rows = len(self._inputs(call)[call.main])
        if self._rows < 2:
            raise ValueError("check_step needs a source with at least 2 rows.")

    def _first_trains(self) -> Array:
        index = np.arange(len(self.call.ids))
        most = self.call.named[self.call.main].most_rows()
        return index if most is None else index[most.cumsum() - most < _MOST_ROWS]

    def _inputs(self, call: FrameCall) -> dict[Any, Array]:
        counts = self._trains.get(call.named[call.main]).counts
        return {
            name: beside(self._trains, counts, column, call.ids, (call.main, name))[:_MOST_ROWS]
            for name, column in call.named.items()
        }

    def _run(self, region: Region, rows: slice = slice(None)) -> Results:
        """What the step returns for some rows of a region. It gets copies, which must stay."""
        call = self.call.within(region)
        arrays = {name: array[rows] for name, array in self._inputs(call).items()}
        copies = {name: array.copy() for name, array in arrays.items()}
        function = call.function_for(compose(self.call.region, region))
        results = checked(call.call(function, copies), len(arrays[call.main]))
        self._compare("purity", copies, arrays)
        return {name: array.copy() for name, array in results.items()}

    def _first_region(self) -> Region:
        """A step that adds up never sees more than a module."""
        return self.call.own_cutting.modules(self._all)[0] if self.call.adds_up else self._all

    def check_rows(self) -> None:
        region = self._first_region()
        expected = self._run(region)
        self._compare("repetition", self._run(region), expected)
        alone = [self._run(region, slice(row, row + 1)) for row in range(self._rows)]
        joined = {name: concatenate([each[name] for each in alone]) for name in expected}
        self._compare("rows", joined, expected)
        backwards = self._run(region, slice(None, None, -1))
        self._compare("rows", {name: array[::-1] for name, array in backwards.items()}, expected)

    def check_regions(self) -> None:
        expected, cutting = self._run(self._all), self.call.own_cutting
        assert self.call.outputs is not None
        for name, field in self.call.outputs.items():
            for law, wanted in self._regions(field.shape, field.modules is not None):
                needed = cutting.input_region(field, wanted)
                made = None if needed is None else cutting.output_region(field, needed)
                if needed is not None and made is not None:
                    part = expected[name][(slice(None), *as_index(made))]
                    self._compare(law, {name: self._run_for(law, needed)[name]}, {name: part})

    def _regions(self, shape: tuple[int, ...], modules: bool) -> Iterator[tuple[str, Any]]:
        every = tuple(range(size) for size in shape)
        for module in range(shape[0] if modules else 0):
            yield "modules", (range(module, module + 1), *every[1:])
        if self.call.cutting.acts_on == "pixel":
            yield "pixels", tuple(range(min(size, 1)) for size in shape)
            yield "pixels", tuple(range(size // 2, size) for size in shape)
            yield "pixels", tuple(range(0, size, 2) for size in shape)

    def check_adding(self) -> None:
        cutting = self.call.own_cutting
        parts = [self._run_for("adding", region) for region in cutting.modules(self._all)]
        totals = {name: np.add.reduce([part[name] for part in parts]) for name in parts[0]}
        for name, sums in parts[0].items():
            narrow = (
                sums.dtype.kind == "b" or (totals[name] != totals[name].astype(sums.dtype)).any()
            )
            if sums.dtype.kind in "biu" and narrow:
                self._fail("adding", f"Its sum {name!r} does not fit its type, {sums.dtype}.")
        added = checked(cutting.after_adding(totals.get(None, totals)), self._rows)
        at_once = self.call.call(cutting.function, self._inputs(self.call))
        expected = checked(cutting.after_adding(at_once), self._rows)
        self._compare("adding", added, expected, self._rtol)

    def check_mask(self) -> dict[Name, str]:
        """Make some more pixels bad, and see what becomes of them."""
        call, arrays = self.call, self._inputs(self.call)
        verdicts: dict[Name, str] = {}
        if call.adds_up or call.outputs is None or not has_pixels(self._frame):
            return {}
        rows, before = arrays[call.main], self._run(self._all)
        planted = (np.random.default_rng(0).random(rows.shape) < _SHARE_PLANTED) & ~gaps_in(rows)
        with np.errstate(invalid="ignore"):  # The planted NaN is not the user's to hear of.
            holed = arrays | {call.main: blanked(rows, planted)}
            after = checked(call.call(call.function_for(call.region), holed), len(rows))
        for key in (key for key, image in before.items() if image.shape == rows.shape):
            gaps, verdict = gaps_in(after[key]), "passes on"
            if (gaps & ~planted & ~gaps_in(before[key])).any():
                verdict = "changes"
            elif (planted & ~gaps).any() and not call.outputs[key].has_gaps:
                verdict = "drops"
            verdicts[key or call.main] = verdict
        return verdicts

    def _run_for(self, law: str, region: Region) -> Results:
        """A step with tables for whole frames often fails on a region, which breaks the law too."""
        try:
            return self._run(region)
        except (ValueError, IndexError) as error:
            self._fail(law, f"On a region it raised {error!r}.")

    def _compare(self, law: str, found: Results, expected: Results, rtol: float = 0) -> None:
        for name, array in expected.items():
            if difference := difference_of(found[name], array, rtol):
                self._fail(law, f"{'Its output' if name is None else repr(name)} {difference}.")

    def _fail(self, law: str, detail: str) -> NoReturn:
        name = type(self._step).__name__
        raise AssertionError(f"{name} breaks the law of {law}: {_LAWS[law]}. {detail}")
