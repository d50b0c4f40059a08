"""``trainmap dark``, ``hits``, ``azimuthal`` and ``scan``."""

from __future__ import annotations

from typing import Any

import numpy as np

import trainmap as tm
from trainmap import kernels

from . import geometry, plots
from .delivery import deliver
from .display import Answer, counted
from .errors import UsageError
from .inputs import Input, choose_trains, described, prepare
from .invocation import Invocation
from .logs import log

# A photon's energy in keV times its wavelength in metres.
KEV_METRES = 1.239841984e-9
_STAGES = ("high gain", "medium gain", "low gain")


def _frames(call: Invocation, found: Input, *, masked: bool) -> tm.Functor:
    whole = choose_trains(call, found.main())
    stored = described(whole)
    raw = found.kind == "run" and stored.modules is not None and stored.dtype == np.uint16
    if raw and call.constants is None:
        advice = f"{call.title} is raw. Correct it with --constants, from 'trainmap dark'."
        kept = stored if call.roi is None else described(whole.roi(call.roi))
        if len(kept.shape) > 3:  # Its gain plane would count as signal.
            raise UsageError(advice)
        log.warning("%s", advice)
    return prepare(call, whole, masked=masked)


def _mean_image(result: tm.Result) -> tm.Result:
    total = result["image"]
    mean = (total["sum"] / total["count"].where(total["count"] > 0)).astype(np.float32)
    image = total.assign(mean=mean.assign_attrs(total["sum"].attrs))[["mean", "count"]]
    return tm.Result({**result, "image": image}, result.report)


def _with_image(figure: Any, result: tm.Result, layout: Any, others: int) -> list[Any]:
    """Draw the mean frame, if frames are images, and give the axes for the other panels."""
    mean = result["image"]["mean"]
    if mean.ndim < 2:
        return plots.panels(figure, others)
    first, *rest = plots.panels(figure, others + 1)
    plots.image(first, mean, "mean", layout)
    first.set_title("Mean frame")
    return rest


def dark(call: Invocation) -> Answer | None:
    if call.low and not call.medium:
        raise UsageError("--low needs --medium too.")
    inputs = [Input(call, paths) for paths in (call.paths, call.medium, call.low) if paths]
    runs = [prepare(call, choose_trains(call, found.main())) for found in inputs]
    layout = geometry.load(call.geometry, runs[0])
    own = ("layout", "gain", "sigmas", "offset_limits", "noise_limits")
    constants = kernels.darks(runs, **{name: getattr(call, name) for name in own}, **call.options)
    if not call.leads:
        return None
    result = constants.to_result()
    assert constants.mask is not None
    bad = constants.mask.any(axis=(0, 1))
    headline = f"{counted(int(bad.sum()), 'bad pixel')} of {bad.size:,}, in any cell or stage"

    def draw(figure: Any) -> None:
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


def noise_histogram(axes: Any, constants: kernels.Constants) -> None:
    assert constants.noise is not None
    span = (0.0, float(np.nanmax(constants.noise)) or 1.0)
    for name, noise in zip(_STAGES, constants.noise, strict=False):
        axes.stairs(*np.histogram(noise, 80, span), label=name)
    axes.set(xlabel="noise (ADU)", ylabel="pixels in all cells", yscale="log")
    if len(constants.noise) > 1:
        axes.legend()


def hits(call: Invocation) -> Answer | None:
    source = _frames(call, Input(call, call.paths), masked=True)
    layout = geometry.load(call.geometry, source)
    own = {"sigmas": call.sigmas, "window": call.window, "also": {"image": tm.Sum()}}
    result = kernels.find_hits(source, call.threshold, mask_bits=0, **own, **call.options)
    if not call.leads:
        return None
    result = _mean_image(result)
    found = result["hits"]
    count, frames = int(found["hit"].sum()), found["hit"].size
    headline = f"{counted(count, 'hit')} in {counted(frames, 'frame')} ({float(found['rate']):.2%})"

    def draw(figure: Any) -> None:
        lit, rate = _with_image(figure, result, layout, 2)
        plots.lit_pixels(lit, found)
        plots.hit_rate(rate, found)

    return deliver(call, result, draw, headline, hits=count, frames=frames, rate=found["rate"].data)


def azimuthal(call: Invocation) -> Answer | None:
    if call.geometry is None:
        raise UsageError("Give the --geometry: a pyFAI .poni file or a CrystFEL .geom file.")
    if call.energy is not None and call.wavelength is not None:
        raise UsageError("Give --energy or --wavelength, not both.")
    source = _frames(call, Input(call, call.paths), masked=True)
    layout = geometry.load(call.geometry, source)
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
    also = {"image": tm.Sum()}
    result = kernels.integrate(source, step, per_frame=call.per_frame, also=also, **call.options)
    if not call.leads:
        return None
    result = _mean_image(result)

    def draw(figure: Any) -> None:
        (axes,) = _with_image(figure, result, layout, 1)
        plots.profile(axes, result["profile"]["intensity"])
        axes.set_title("Azimuthal profile")

    return deliver(call, result, draw)


def scan(call: Invocation) -> Answer | None:
    found = Input(call, call.paths)
    source = _frames(call, found, masked=False)
    slow = found.aux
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
    result = kernels.scan(
        source,
        i0,
        delay,
        pattern=call.pattern,
        bins=call.bins and np.linspace(call.bins[0], call.bins[1], call.bins[2] + 1),
        tolerance=call.tolerance,
        absorption=call.absorption,
        slots=call.slots,
        mask_bits=0 if call.mask_bits == 0 else None,
        **call.options,
    )
    if not call.leads:
        return None
    curve = result["scan"]

    def draw(figure: Any) -> None:
        difference, both = plots.panels(figure, 2)
        name = "-log(on) + log(off)" if call.absorption else "on - off"
        difference.axhline(0, color=plots.GREY, linewidth=0.6)
        plots.delay_curve(difference, curve, "difference", name)
        difference.set_title("Pumped minus unpumped, with standard errors")
        for variable, colour in (("on", plots.ORANGE), ("off", plots.BLUE)):
            plots.delay_curve(both, curve, variable, "signal / I0", color=colour, label=variable)
        both.set_title("Pumped and unpumped")
        both.legend()

    chosen = slow.run.chosen if slow.kind == "run" else {"--i0": call.i0, "--motor": call.motor}
    used = {"i0": chosen["--i0"], "motor": chosen["--motor"]}
    curve.attrs |= used
    headline = f"{counted(curve.sizes['delay'], 'delay')} of {used['motor']}; I0 from {used['i0']}"
    return deliver(call, result, draw, headline, **used)
