"""The rule of each analysis's dataset, by its ``combines_as``. Saved results hold these names."""

from __future__ import annotations

from . import hits, images, profile, scan, xpcs

RULES = {
    "kernels.crystals": hits.PEAKS_RULE,
    "kernels.crystals.powder": images.POWDER_RULE,
    "kernels.find_hits": hits.LIT_RULE,
    "kernels.integrate": profile.RULE,
    "kernels.integrate.frames": profile.FRAMES_RULE,
    "kernels.mean_image": images.MEAN_RULE,
    "kernels.scan": scan.RULE,
    "kernels.xpcs": xpcs.RULE,
}
