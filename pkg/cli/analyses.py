"""``trainmap dark``, ``azimuthal`` and ``scan``, and the frames that the analyses work on."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

import trainmap as tm
from trainmap import kernels

from ..kernels.analyses.mean_image import with_mean_image
from ..kernels.analyses.profile import profile_analysis
from ..kernels.analyses.scan import scan_analysis
from . import geometry, plots
from .delivery import deliver
from .display import Answer, counted
from .errors import UsageError
from .inputs import Input, described
from .invocation import Invocation
from .jobs import CommandWork, execute
from .logs import log
from .selection import choose_trains, end_to_end, prepare

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A photon's energy in keV times its wavelength in metres.
KEV_METRES = 1.239841984e-9
_STAGES = ("high gain", "medium gain", "low gain")


def corrected_frames(found: Input, *, masked: bool) -> tm.Functor:
    """The frames for an analysis. Raw ones without ``--constants`` draw a warning or an error."""
    call, whole = found.call, choose_trains(found)
    stored = described(whole)
    raw = found.kind == "run" and stored.modules is not None and stored.dtype == np.uint16
    if raw and call.constants is None:
        title = found.name if found.one_of_several else call.title
        advice = f"{title} is raw. Correct it with --constants, from 'trainmap dark'."
        kept = stored if call.roi is None else described(whole.roi(call.roi))
        if len(kept.shape) > 3:  # Its gain plane would count as signal.
            raise UsageError(advice)
        log.warning("%s", advice)
    return prepare(call, whole, masked=masked)


def dark(call: Invocation) -> Answer | None:
    if call.low and not call.medium:
        raise UsageError("--low needs --medium too.")
    inputs = [Input(call, paths) for paths in (call.paths, call.medium, call.low) if paths]
    runs = [prepare(call, choose_trains(found)) for found in inputs]
    layout = geometry.load(call.geometry, runs[0])
    own = ("layout", "gain", "sigmas", "offset_limits", "noise_limits")
    constants = kernels.darks(runs, **{name: getattr(call, name) for name in own}, **call.options)
    if not call.leads:
        return None
    result = constants.to_result()
    assert constants.mask is not None
    bad = constants.mask.any(axis=(0, 1))
    headline = f"{counted(int(bad.sum()), 'bad pixel')} of {bad.size:,}, in any cell or stage"

    def draw(figure: Figure) -> None:
        found = result["constants"]
        first = found.isel(stage=0)
        noise, offset, spread = plots.panels(figure, 3)
        for axes, name in ((noise, "noise"), (offset, "offset")):
            mean = first[name].mean("cell", keep_attrs=True)
            if mean.ndim < 2:
                plots.line(axes, mean, name)
            else:
                plots.image(axes, mean, name, layout)
            axes.set_title(f"{name.capitalize()} in the first stage, mean over cells")
        noise_histogram(spread, constants)
        spread.set_title(headline)

    return deliver(call, result, draw, headline, bad_pixels=bad.sum(), pixels=bad.size)


def noise_histogram(axes: Axes, constants: kernels.Constants) -> None:
    assert constants.noise is not None
    span = (0.0, float(np.nanmax(constants.noise)) or 1.0)
    for name, noise in zip(_STAGES, constants.noise, strict=False):
        axes.stairs(*np.histogram(noise, 80, span), label=name)
    axes.set(xlabel="noise (ADU)", ylabel="pixels in all cells", yscale="log")
    if len(constants.noise) > 1:
        axes.legend()


def azimuthal(call: Invocation) -> Answer | None:
    return execute(call, azimuthal_job)


def azimuthal_job(call: Invocation, inputs: Sequence[Input]) -> CommandWork:
    if call.geometry is None:
        raise UsageError("Give the --geometry: a pyFAI .poni file or a CrystFEL .geom file.")
    if call.energy is not None and call.wavelength is not None:
        raise UsageError("Give --energy or --wavelength, not both.")
    sources = [corrected_frames(found, masked=True) for found in inputs]
    layout = geometry.load(call.geometry, sources[0])
    step = kernels.Azimuthal(
        layout,
        call.npt,
        distance=call.distance,
        wavelength=call.wavelength if call.energy is None else KEV_METRES / call.energy,
        unit=call.unit,
        radial_range=call.radial_range,
        polarization_factor=call.polarization,
        split=call.split,
        mask_bits=0,
    )
    source = end_to_end(inputs, sources)
    analysis = profile_analysis(source, step, per_frame=call.per_frame, also={"image": tm.Sum()})

    def answer(result: tm.Result) -> Answer:
        def draw(figure: Figure) -> None:
            (axes,) = plots.beside_mean_frame(figure, result["image"]["mean"], layout, 1)
            plots.profile(axes, result["profile"]["intensity"])
            axes.set_title("Azimuthal profile")

        return deliver(call, result, draw)

    return CommandWork(analysis.then(with_mean_image), answer)


def scan(call: Invocation) -> Answer | None:
    return execute(call, scan_job)


def scan_job(call: Invocation, inputs: Sequence[Input]) -> CommandWork:
    frames = [corrected_frames(found, masked=False) for found in inputs]
    beside = [_i0_and_delay(found.aux) for found in inputs]
    used = _chosen_keys(inputs)
    i0: tm.Functor | str
    delay: tm.Functor | str
    if len(inputs) == 1:
        source, i0, delay, field = frames[0], beside[0]["i0"], beside[0]["delay"], None
    else:  # Each run is joined on its own, since train IDs may recur in another.
        joins = [tm.trains({"det": det, **more}) for det, more in zip(frames, beside, strict=True)]
        source, i0, delay, field = end_to_end(inputs, joins), "i0", "delay", "det"
    layout = geometry.load(call.geometry, frames[0])
    analysis = scan_analysis(
        source,
        i0,
        delay,
        pattern=None if call.pattern == ["none"] else call.pattern,
        bins=call.bins and np.linspace(call.bins[0], call.bins[1], call.bins[2] + 1),
        tolerance=call.tolerance,
        absorption=call.absorption,
        slots=call.slots,
        pulse_ids=call.pulse_ids,
        per_pixel=call.per_pixel,
        field=field,
        mask_bits=0 if call.mask_bits == 0 else None,
    )

    def answer(result: tm.Result) -> Answer:
        curve = result["scan"]
        curve.attrs |= used
        delays = counted(curve.sizes["delay"], "delay")
        headline = f"{delays} of {used['motor']}; I0 from {used['i0']}"
        draw = functools.partial(plots.scan, curve=curve, geometry=layout)
        return deliver(call, result, draw, headline, **used)

    return CommandWork(analysis, answer)


def _i0_and_delay(slow: Input) -> dict[str, tm.Functor]:
    call = slow.call
    if slow.kind != "run" and not (call.i0 and call.motor):
        raise UsageError(
            "Name the datasets with --i0 and --motor, as this is no European XFEL run."
        )
    xgms, motors = (slow.run.xgms, slow.run.motors) if slow.kind == "run" else ([], [])
    i0 = slow.beside(call.i0, "--i0", xgms) if call.i0 else slow.run.only("XGM", "--i0", xgms)
    if call.motor:
        delay = slow.beside(call.motor, "--motor", motors)
    else:
        delay = slow.run.only("motor", "--motor", slow.run.moving_motors())
    return {"i0": i0, "delay": delay}


def _chosen_keys(inputs: Sequence[Input]) -> dict[str, str]:
    """What serves as I0 and as the motor, which must be the same in every run."""
    used = {}
    for name in ("i0", "motor"):
        keys = {}
        for found in inputs:
            slow = found.aux
            key = slow.run.chosen[f"--{name}"] if slow.kind == "run" else getattr(slow.call, name)
            keys[key] = f"{key} in {found.name}"
        if len(keys) > 1:
            raise UsageError(f"Choose one --{name} for all runs: {', '.join(keys.values())}.")
        (used[name],) = keys
    return used
