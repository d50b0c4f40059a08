"""The jobs that trainmap and its peers all run."""

from . import formats, frames, raw, whole_detector

JOBS = {
    "chain": whole_detector.Chain,
    "profiles": whole_detector.Profiles,
    "sixteen": whole_detector.MeanStd,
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
    "masked": formats.Masked,
    "jungfrau": formats.Jungfrau,
    "bitshuffle": formats.Bitshuffle,
}
