"""`kernels.peaks` against OM's peakfinder8, in CPU time and by the peaks that both find."""

import statistics
import time

import numpy as np

import trainmap as tm
from trainmap import kernels

SIDE, FRAMES, SPOTS = 1024, 96, 100
THRESHOLD, SNR, MIN_PIXELS, MAX_PIXELS, BACKGROUND_RADIUS = 10.0, 5.0, 2, 200, 3
REPEATS = 3


def water_jet(frames, side, spots, seed=0):
    """Photon counts of a water ring whose strength varies threefold, with spots on some frames.

    `spots` has their number for each frame. Gives the frames, each pixel's radius, and the
    (frame, ss, fs) of the spots. Those are 16 pixels or more apart, and off the beam.
    """
    rng = np.random.default_rng(seed)
    radii = np.hypot(*np.indices((side, side)) - side / 2 + 0.3).astype(np.float32)
    water = 1 + 8 * np.exp(-(((radii - 0.35 * side) / (0.08 * side)) ** 2))
    sites = np.mgrid[12 : side - 12 : 20, 12 : side - 12 : 20].reshape(2, -1).T
    sites = sites[radii[*sites.T] > 30]
    data, planted = np.empty((frames, side, side), np.float32), []
    for frame, count in enumerate(np.broadcast_to(spots, frames)):
        expected = water * rng.uniform(0.5, 1.5)
        for site in rng.choice(sites, count, replace=False):
            ss, fs = site + rng.uniform(-2, 2, 2)
            y, x = np.ogrid[site[0] - 7 : site[0] + 8, site[1] - 7 : site[1] + 8]
            expected[y, x] += rng.uniform(60, 300) * np.exp(-((y - ss) ** 2 + (x - fs) ** 2) / 2)
            planted.append((frame, ss, fs))
        data[frame] = rng.poisson(expected)
    return data, radii, np.reshape(planted, (-1, 3))


def peaks_of_om(frames, radii):
    """The (frame, ss, fs) of OM's peaks, without its sampling mode."""
    from om.algorithms._crystallography import peakfinder_8

    good, no_samples = np.ones(radii.shape, np.int8), np.zeros(1, np.int32)
    one_panel = (radii.shape[1], radii.shape[0], 1, 1)
    rules = (THRESHOLD, SNR, MIN_PIXELS, MAX_PIXELS, BACKGROUND_RADIUS)
    found = []
    for number, frame in enumerate(frames):
        sampling = (0, no_samples, no_samples, 0)
        fs, ss, *_ = peakfinder_8(2048, frame, good, radii, *sampling, *one_panel, *rules)
        found += [(number, *place) for place in zip(ss, fs, strict=True)]
    return np.reshape(found, (-1, 3))


def collected(events):
    """The (frame, ss, fs) of events, for one frame a train."""
    result = tm.reduce({name: tm.Collect(name) for name in ("ss", "fs")}, events, backend="serial")
    ss, fs = result["ss"]["value"], result["fs"]["value"]
    return np.column_stack([ss["trainId"].values, ss.values, fs.values])


def distances(these, those):
    """From each of these peaks to the nearest of those in its frame, in pixels."""
    nearest = []
    for frame, ss, fs in these:
        own = those[those[:, 0] == frame]
        nearest.append(np.hypot(own[:, 1] - ss, own[:, 2] - fs).min(initial=np.inf))
    return np.array(nearest)


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def checks():
    frames, radii, planted = water_jet(FRAMES, SIDE, np.resize([SPOTS, 0], FRAMES))
    events = kernels.peaks(frames, radii, threshold=THRESHOLD, snr=SNR)
    calls = [lambda: collected(events), lambda: peaks_of_om(frames, radii)]
    ours, theirs = (call() for call in calls)
    rounds = [[cpu_seconds(call) for call in calls] for _ in range(REPEATS)]
    own, peer = (1000 * statistics.median(times) / FRAMES for times in zip(*rounds, strict=True))
    title = f"OM's CPU time over that of `peaks`, on frames of {SIDE} x {SIDE}"
    yield title, f"{peer / own:.1f} ({peer:.1f} and {own:.1f} ms a frame)", "at least 4"

    found = [int((distances(planted, each) < 1).sum()) for each in (ours, theirs)]
    false = [int((distances(each, planted) >= 1).sum()) for each in (ours, theirs)]
    yield f"peaks found of {len(planted)} planted", str(found[0]), f"at least OM's {found[1]}"
    yield "false peaks", str(false[0]), f"at most OM's {false[1]}"
    agree = (distances(theirs, ours) < 0.01).mean()
    yield "OM's peaks that `peaks` has within 0.01 pixels", f"{agree:.1%}", "at least 99%"
