"""The mean frame that the commands save beside an analysis."""

from __future__ import annotations

import numpy as np

import trainmap as tm


def with_mean_image(result: tm.Result) -> tm.Result:
    """Turn the `tm.Sum` called ``"image"`` into a ``mean`` of float32."""
    total = result["image"]
    mean = (total["sum"] / total["count"].where(total["count"] > 0)).astype(np.float32)
    image = total.assign(mean=mean.assign_attrs(total["sum"].attrs))[["mean", "count"]]
    image = image.assign_attrs(combines_as="kernels.mean_image")
    return tm.Result({**result, "image": image}, result.report)
