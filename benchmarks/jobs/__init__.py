"""The jobs that trainmap and its peers all run."""

from . import formats, frames, raw

JOBS = {
    "meanstd": raw.MeanStd,
    "median": raw.Median,
    "correction": raw.Correction,
    "lit": frames.Lit,
    "azimuthal": frames.Azimuthal,
    "deflate": formats.Deflate,
    "kernel": frames.SameKernel,
    "roi": frames.Roi,
    "small": frames.SmallTrains,
    "uneven": frames.Uneven,
    "sixteen": raw.SixteenModules,
    "masked": formats.Masked,
    "jungfrau": formats.Jungfrau,
    "bitshuffle": formats.Bitshuffle,
}
