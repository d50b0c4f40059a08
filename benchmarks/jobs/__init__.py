"""The jobs that trainmap and its peers all run."""

from . import composed, events, formats, frames, raw, whole_detector

JOBS = {
    "chain": whole_detector.Chain,
    "stages": composed.OtherStages,
    "photons": composed.Photons,
    "histograms": composed.Histograms,
    "function": composed.PlainFunction,
    "step": composed.OwnStep,
    "map": composed.MapKernel,
    "proc": composed.CorrectedFiles,
    "counts": composed.CountedFiles,
    "photon-list": events.PhotonList,
    "xpcs": events.Xpcs,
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
    "jungfrau": formats.Jungfrau,
    "bitshuffle": formats.Bitshuffle,
}
