"""Opening a European XFEL run, and finding its detector, XGM and motor."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

import trainmap as tm

from ..functors.errors import near_matches
from ..functors.h5.beam import energy_of_wavelengths
from ..functors.sources.euxfel.checks import damaged_files, repeated_train
from ..functors.sources.euxfel.models import number_in_name
from ..functors.sources.euxfel.passed_over import own_list_of_files
from ..functors.sources.euxfel.xgm import ALL_PULSES, own_pulses_key
from .errors import Failure, UsageError, listing
from .logs import log

if TYPE_CHECKING:
    from extra_data import DataCollection
    from extra_data.components import MultimodDetectorBase

MOTOR_KEY = "actualPosition"
ENERGY_OF_FRAME = "data.energyPerFrame"
_WAVELENGTH_KEY = "pulseEnergy.wavelengthUsed"  # An XGM's, in nm.
_MODULE_FILE = re.compile(r"-(?:AGIPD|DSSC|JNGFR|LPD)(\d\d)-S\d+\.h5$")

# EXtra-data takes about a second to start its processes.
_PARALLEL_FROM = 200
# A motor has moved if its range is this many times its usual change from train to train.
_MOVED = 20


class Run:
    """A run's files, as EXtra-data opens them.

    EXtra-data leaves out a file that it cannot open, and refuses a run in which a suspect train
    repeats an ID. Here both are errors that name the file, unless `lenient`. Neither is an error
    in the files of a module that is not among `modules`.

    Attributes
    ----------
    damaged
        The reason for each file that was left out.
    chosen
        The key that was found for each flag.
    """

    def __init__(
        self,
        files: Sequence[str],
        cleanup: contextlib.ExitStack,
        *,
        lenient: bool,
        parallel: bool,
        modules: Sequence[int] | None = None,
        parallel_gain: bool = False,
    ) -> None:
        self.files = [os.path.abspath(file) for file in files]
        self.damaged: dict[str, str] = {}
        self.chosen: dict[str, str] = {}
        self._cleanup = cleanup
        self._lenient = lenient
        self._parallel = parallel and len(files) >= _PARALLEL_FROM
        self._modules = modules
        self._parallel_gain = parallel_gain
        self.data = self._open()

    def _open(self) -> DataCollection:
        # EXtra-data builds arrays of whatever size an index claims, so the claims come first.
        self._leave_out(damaged_files(self.files, {}))
        try:
            return self._open_usable(self.files, suspects=True)
        except ValueError:  # Its answer to a train ID that a source has twice.
            pass
        wanted = [file for file in self.files if not self._is_left_out(file)]
        with contextlib.suppress(ValueError):
            return self._open_usable(wanted, suspects=True)
        usable = [file for file in wanted if file not in self.damaged]
        repeat = repeated_train(usable)
        if repeat is None:
            raise tm.DataError("EXtra-data cannot open this run. Try 'extra-data-validate' on it.")
        if not repeat.suspect:
            raise tm.DataError(f"{repeat} Leave out one of the files.")
        if not self._lenient:
            raise tm.DataError(f"{repeat} To leave out suspect trains, pass --on-error skip.")
        log.warning("Left out all suspect trains. %s", repeat)
        return self._open_usable(wanted, suspects=False)

    def _open_usable(self, files: Sequence[str], *, suspects: bool) -> DataCollection:
        from extra_data import DataCollection

        usable = [file for file in files if file not in self.damaged]
        data = None
        with contextlib.redirect_stderr(io.StringIO()):
            try:
                data = DataCollection.from_paths(
                    usable, inc_suspect_trains=suspects, parallelize=self._parallel
                )
                self._cleanup.enter_context(data)
            except Exception as error:
                if type(error) is not Exception:  # Its way to say that no file is usable.
                    raise
        opened = {os.path.abspath(file.filename) for file in getattr(data, "files", ())}
        self._leave_out({file: _damage(file) for file in usable if file not in opened})
        if data is None:
            raise tm.DataError(next(iter(self.damaged.values())))
        return data

    def _leave_out(self, damaged: Mapping[str, str]) -> None:
        self.damaged |= damaged
        for file, reason in damaged.items():
            if len(self.damaged) == len(self.files):
                raise tm.DataError(reason)
            if not (self._lenient or self._is_left_out(file)):
                raise tm.DataError(f"{reason} To go on without it, pass --on-error skip.")
            log.warning("Left out: %s", reason)

    def _is_left_out(self, file: str) -> bool:
        """Whether a file is of an unwanted module. Of a damaged one, only its name tells."""
        named = _MODULE_FILE.search(os.path.basename(file))
        return bool(named and self._modules is not None and int(named[1]) not in self._modules)

    @functools.cached_property
    def detectors(self) -> dict[str, type[MultimodDetectorBase]]:
        """EXtra-data's class for each multi-module detector, by name."""
        from extra_data.components import identify_multimod_detectors

        return dict(sorted(identify_multimod_detectors(self.data), key=lambda pair: pair[0]))

    @functools.cached_property
    def xgms(self) -> list[str]:
        return self._having(ALL_PULSES, self.data.instrument_sources)

    @functools.cached_property
    def motors(self) -> list[str]:
        return self._having(MOTOR_KEY, self.data.control_sources)

    def _having(self, key: str, sources: Iterable[str]) -> list[str]:
        return [name for name in self._current(sources) if key in self.data[name]]

    def _current(self, sources: Iterable[str]) -> list[str]:
        return sorted(set(sources) - set(self.data.legacy_sources))

    def frames(
        self, wanted: str | None, modules: list[int] | None, *, unfold: bool = False
    ) -> tm.Functor:
        """The data that ``--source`` names, or that of the only detector.

        With `unfold`, a JUNGFRAU module that is named gives a frame for each of its memory cells.
        """
        name, _, key = (wanted or "").partition(",")
        exact = name in self.data.all_sources
        found = [] if exact else _matching(name, list(self.detectors))
        if len(found) > 1:
            raise UsageError(f"Choose a detector with --source: {listing(found)}")
        if found:
            log.info("detector: %s", found[0])
            detector = self._component(found[0], modules)
            key = key or ("data.adc" if "data.adc" in detector else "image.data")
            if key not in detector:
                first = next(iter(detector.source_to_modno))
                offer = near_matches(key, self.data[first].keys())
                raise UsageError(f"{found[0]} has no key {key!r}. {offer}")
            with own_list_of_files():
                return tm.trains(detector[key], modules=modules)
        if wanted is None:
            raise UsageError(
                "The run has no multi-module detector. Choose with --source SOURCE,KEY among: "
                + listing(self._current(self.data.instrument_sources or self.data.all_sources))
            )
        if modules is not None:
            raise UsageError(f"--modules applies to a whole detector, which {name} is not.")
        if self._parallel_gain:
            raise UsageError(f"--parallel-gain applies to a whole LPD, which {name} is not.")
        named = self.key(wanted, "--source")
        rows = named.fields[named.resolve(None)]
        if not (unfold and rows.detector == "jungfrau" and rows.shape[:-2] > (1,)):
            return named
        source = self.chosen["--source"].partition(",")[0]
        return self.frames(source.partition("/")[0], [number_in_name(source)])

    def _component(self, name: str, modules: list[int] | None) -> MultimodDetectorBase:
        """EXtra-data's object for a detector, which compares the frame counts of its modules."""
        kind = self.detectors[name]
        options = {}
        if self._parallel_gain:
            if not kind.__name__.startswith("LPD"):
                raise UsageError(f"--parallel-gain applies to LPD, which {name} is not.")
            options["parallel_gain"] = True
        sources = [each for each in self.data.instrument_sources if each.startswith(f"{name}/")]
        self._check_indexes(sources, "data" if kind.__name__ == "JUNGFRAU" else "image")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Falling back to raw data")
            # All modules come first, so that positions of trains do not depend on --modules.
            with contextlib.suppress(ValueError):
                return kind(self.data, name, **options)
            try:
                return kind(self.data, name, modules, **options)
            except ValueError as error:
                advice = "Leave out a module with --modules, or trains by giving fewer files."
                raise tm.DataError(f"{name}: {error}. {advice}") from error

    def _check_indexes(self, sources: Iterable[str], group: str) -> None:
        """Go on without the files whose index of this group is unsound, or refuse them."""
        damaged: dict[str, str] = {}
        for source in self._current(sources):
            files = [file.filename for file in self.data[source].files]
            damaged |= damaged_files(files, {source: [group]})
        if damaged:
            self._leave_out(damaged)
            self.data = self._open()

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
        usual = ("image.data", "data.adc", ALL_PULSES, MOTOR_KEY, "data.image.pixels")
        if not key:
            key = next((each for each in usual if each in source), "")
            if key == ALL_PULSES:
                key = own_pulses_key(found[0], keys, sources)
        if not key and len(keys) != 1:
            raise UsageError(f"Add a key, as {flag} {found[0]},KEY, from: {listing(keys)}")
        key = key or keys[0]
        if key not in source:
            raise UsageError(f"{found[0]} has no key {key!r}. {near_matches(key, keys)}")
        self.chosen[flag] = f"{found[0]},{key}"
        log.info("%s %s", flag, self.chosen[flag])
        self._check_indexes(found, source[key].index_group)
        if found[0] not in self.data.all_sources:
            raise tm.DataError(f"Every file of {found[0]} is damaged.")
        with own_list_of_files():
            return tm.trains(self.data[found[0], key])

    def lit_frames(self, wanted: str) -> tm.Functor | None:
        """The facility's match of frames to pulses, if ``--i0`` names that source."""
        having = self._having("data.nPulsePerFrame", self.data.instrument_sources)
        found = _matching(wanted, having) if "litfrm" in wanted.lower() else []
        if not found:
            return None
        self.key(f"{wanted},{ENERGY_OF_FRAME}", "--i0", found)  # This checks it, and notes it.
        with own_list_of_files():
            return tm.trains(self.data[found[0]])

    def photon_energy(self) -> float | None:
        """In keV, if the run's XGMs were all set to one throughout the run."""
        xgms = self._having(_WAVELENGTH_KEY, self.data.control_sources)
        readings = [self.data[xgm, _WAVELENGTH_KEY].ndarray().ravel() for xgm in xgms]
        return energy_of_wavelengths(np.concatenate([[], *readings]) * 1e-9)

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
        readings = tm.trains(self.data[motor, MOTOR_KEY])
        values = np.array([value for _, _, value in readings], float).ravel()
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
