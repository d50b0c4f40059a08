"""What earlier releases recorded of the pulses."""

from __future__ import annotations

from ...functors.pulses import choose, join, labelled_frames, paired_rows, pairing, per_pulse
from ...functors.runtime.declared import declare

declare(choose.frames, "frames", "field which")
declare(join._is_empty, "_is_empty")
declare(labelled_frames._is_listed, "_is_listed")
declare(labelled_frames._in_train, "_in_train")
declare(paired_rows._part_of_pairs, "_part_of_pairs")
declare(pairing.Partner, "Partner", "by_id frame_keys key keys rows slots")
declare(pairing.Pairing, "Pairing", "ids key needed partners places pulse_ids")
declare(
    per_pulse._PerPulse,
    "PerPulse",
    "ids like name slots",
    options={"noted": None},
    derived="places pulse_ids",
)
declare(per_pulse.per_pulse, "per_pulse", "field like pulse_ids slots")
