"""How the datasets of the whole analyses combine, by the names in their ``combines_as``.

Saved results hold these names, so they never change. `tm.combine` imports this file when it
meets one of them.
"""

from __future__ import annotations

from . import crystals, hits, mean_image, profile, scan_curve
from . import xpcs_result as speckle_result

RULES = {
    "kernels.crystals": crystals.RULE,
    "kernels.crystals.powder": crystals.POWDER_RULE,
    "kernels.find_hits": hits.RULE,
    "kernels.integrate": profile.RULE,
    "kernels.integrate.frames": profile.FRAMES_RULE,
    "kernels.mean_image": mean_image.RULE,
    "kernels.scan": scan_curve.RULE,
    "kernels.xpcs": speckle_result.RULE,
}
