"""Opening a European XFEL run, and finding its detector, XGM and motor."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.errors import near_matches
from .errors import Failure, UsageError, listing
from .logs import log

XGM_KEY, MOTOR_KEY = "data.intensityTD", "actualPosition"

# EXtra-data takes about a second to start its processes.
_PARALLEL_FROM = 200
# A motor has moved if its range is this many times its usual change from train to train.
_MOVED = 20


class Run:
    """A run's files, as EXtra-data opens them.

    EXtra-data leaves out a file that it cannot open. Here that is an error unless `lenient`, and
    then `damaged` has the reason for each. `chosen` has the key that was found for each flag.
    """

    def __init__(
        self, files: Sequence[str], cleanup: contextlib.ExitStack, *, lenient: bool, parallel: bool
    ) -> None:
        from extra_data import DataCollection

        self.files = [os.path.abspath(file) for file in files]
        self.data: Any = None
        self.chosen: dict[str, str] = {}
        with contextlib.redirect_stderr(io.StringIO()):
            try:
                parallel = parallel and len(files) >= _PARALLEL_FROM
                self.data = DataCollection.from_paths(self.files, parallelize=parallel)
                cleanup.enter_context(self.data)
            except Exception as error:
                if type(error) is not Exception:  # Its way to say that no file is usable.
                    raise
        opened = {os.path.abspath(file.filename) for file in getattr(self.data, "files", ())}
        self.damaged = {file: _damage(file) for file in self.files if file not in opened}
        for reason in self.damaged.values():
            if not opened:
                raise tm.DataError(reason)
            if not lenient:
                raise tm.DataError(f"{reason} To go on without it, pass --on-error skip.")
            log.warning("Left out: %s", reason)

    @functools.cached_property
    def detectors(self) -> dict[str, Any]:
        """EXtra-data's class for each multi-module detector, by name."""
        from extra_data.components import identify_multimod_detectors

        return dict(sorted(identify_multimod_detectors(self.data), key=lambda pair: pair[0]))

    @functools.cached_property
    def xgms(self) -> list[str]:
        return self._having(XGM_KEY, self.data.instrument_sources)

    @functools.cached_property
    def motors(self) -> list[str]:
        return self._having(MOTOR_KEY, self.data.control_sources)

    def _having(self, key: str, sources: Any) -> list[str]:
        return [name for name in self._current(sources) if key in self.data[name]]

    def _current(self, sources: Any) -> list[str]:
        return sorted(set(sources) - set(self.data.legacy_sources))

    def frames(self, wanted: str | None, modules: list[int] | None) -> tm.Functor:
        """The data that ``--source`` names, or that of the only detector."""
        name, _, key = (wanted or "").partition(",")
        exact = name in self.data.all_sources
        found = [] if exact else _matching(name, list(self.detectors))
        if len(found) > 1:
            raise UsageError(f"Choose a detector with --source: {listing(found)}")
        if found:
            log.info("detector: %s", found[0])
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Falling back to raw data")
                detector = self.detectors[found[0]](self.data, found[0])
            key = key or ("data.adc" if "data.adc" in detector else "image.data")
            if key not in detector:
                first = next(iter(detector.source_to_modno))
                offer = near_matches(key, self.data[first].keys())
                raise UsageError(f"{found[0]} has no key {key!r}. {offer}")
            return tm.trains(detector[key], modules=modules)
        if wanted is None:
            raise UsageError(
                "The run has no multi-module detector. Choose with --source SOURCE,KEY among: "
                + listing(self._current(self.data.instrument_sources or self.data.all_sources))
            )
        if modules is not None:
            raise UsageError(f"--modules applies to a whole detector, which {name} is not.")
        return self.key(wanted, "--source")

    def key(self, wanted: str, flag: str, among: Sequence[str] = ()) -> tm.Functor:
        """``SOURCE,KEY``. A unique part of the name will do, and an obvious key may be left out."""
        name, _, key = wanted.partition(",")
        sources = self._current(self.data.all_sources)
        found = [name] if name in self.data.all_sources else _matching(name, among)
        found = found or _matching(name, sources)
        if not found:
            raise UsageError(f"{flag}: there is no source {name!r}. {near_matches(name, sources)}")
        if len(found) > 1:
            raise UsageError(f"{flag} {name} could be any of: {listing(found)}")
        source = self.data[found[0]]
        keys = sorted(source.keys(inc_timestamps=False))
        usual = ("image.data", "data.adc", XGM_KEY, MOTOR_KEY, "data.image.pixels")
        key = key or next((each for each in usual if each in source), "")
        if not key and len(keys) != 1:
            raise UsageError(f"Add a key, as {flag} {found[0]},KEY, from: {listing(keys)}")
        key = key or keys[0]
        if key not in source:
            raise UsageError(f"{found[0]} has no key {key!r}. {near_matches(key, keys)}")
        self.chosen[flag] = f"{found[0]},{key}"
        log.info("%s %s", flag, self.chosen[flag])
        return tm.trains(source[key])

    def only(self, what: str, flag: str, candidates: list[str]) -> tm.Functor:
        """The usual key of the one candidate."""
        if len(candidates) > 1:
            raise UsageError(f"Choose the {what} with {flag}: {listing(candidates)}")
        if not candidates:
            raise Failure(
                f"The run has no {what}. Name the values with {flag} SOURCE,KEY, or the run that "
                "has them, such as the raw one, with --aux."
            )
        return self.key(candidates[0], flag)

    def moving_motors(self) -> list[str]:
        """Those that move during the run, or all if there is one or none moves."""
        if len(self.motors) < 2:
            return self.motors
        return [name for name in self.motors if self._moves(name)] or self.motors

    def _moves(self, motor: str) -> bool:
        values = np.asarray(self.data[motor, MOTOR_KEY].ndarray(), float).ravel()
        values = values[np.isfinite(values)]
        if len(values) < 2:
            return False
        # In a short run, even a steady sweep covers few times its own step.
        times = min(_MOVED, len(values) / 2)
        return bool(np.ptp(values) > times * np.median(np.abs(np.diff(values))))


def _matching(part: str, names: Sequence[str]) -> list[str]:
    return [part] if part in names else [name for name in names if part.lower() in name.lower()]


def _damage(file: str) -> str:
    try:
        tm.trains(file)
    except tm.DataError as error:
        return str(error)
    return f"EXtra-data cannot open {file}. Copy the file again."
