"""The synthetic detectors: where their pixels lie, and how they answer to photons."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from ..functors.runtime.arrays import Array

# The digital gain level that AGIPD reports in each stage, and the codes of JUNGFRAU.
LEVELS = (6000.0, 7500.0, 9000.0)
CODES = (0, 1, 3)
LPD_GAIN_SHIFT = 12
LEAST_SWITCH = 50  # No detector leaves its first stage for fewer photons.
HOT_PHOTONS = 50
HOT_BITS, DEAD_BITS = 1 << 0 | 1 << 1, 1 << 1 | 1 << 14
RING_PIXELS = 150
PATTERN_UNIT = 8

_QUADRANTS = ((-525, 625), (-550, -10), (520, -160), (542.5, 475))
_DRAWS = 1 << 20
_ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class Model:
    """A type of detector.

    Attributes
    ----------
    source, aggregator
        The names of a module's source and of its files, to be formatted with its number.
    top
        The raw value of a saturated pixel.
    offset, noise, gain
        Typical values in ADU, for each gain stage.
    switch
        The photons in a pixel from which each later stage takes over.
    """

    name: str
    source: str
    aggregator: str
    numbers: range
    shape: tuple[int, int]
    pixel_size: float
    top: int
    offset: tuple[float, ...]
    noise: tuple[float, ...]
    gain: tuple[float, ...]
    switch: tuple[int, ...]

    @property
    def stages(self) -> int:
        return len(self.gain)


MODELS = {
    "agipd": Model(
        name="agipd",
        source="SPB_DET_AGIPD1M-1/DET/{}CH0:xtdf",
        aggregator="AGIPD{:02}",
        numbers=range(16),
        shape=(512, 128),
        pixel_size=2e-4,
        top=65535,
        offset=(5000, 6500, 7000),
        noise=(6, 4, 3),
        gain=(60, 2, 0.4),
        switch=(50, 1500),
    ),
    "jungfrau": Model(
        name="jungfrau",
        source="SPB_IRDA_JF4M/DET/JNGFR{:02}:daqOutput",
        aggregator="JNGFR{:02}",
        numbers=range(1, 9),
        shape=(512, 1024),
        pixel_size=75e-6,
        top=16383,
        offset=(3000, 14000, 15000),
        noise=(10, 4, 3),
        gain=(100, -4, -0.3),
        switch=(50, 1500),
    ),
    "lpd": Model(
        name="lpd",
        source="FXE_DET_LPD1M-1/DET/{}CH0:xtdf",
        aggregator="LPD{:02}",
        numbers=range(16),
        shape=(256, 256),
        pixel_size=5e-4,
        top=4095,
        offset=(600, 900, 1200),
        noise=(5, 3, 2),
        gain=(40, 4, 0.4),
        switch=(50, 500),
    ),
    "dssc": Model(
        name="dssc",
        source="SCS_DET_DSSC1M-1/DET/{}CH0:xtdf",
        aggregator="DSSC{:02}",
        numbers=range(16),
        shape=(128, 512),
        pixel_size=2.04e-4,
        top=256,
        offset=(40,),
        noise=(1,),
        gain=(3,),
        switch=(),
    ),
}


@dataclasses.dataclass(frozen=True)
class Module:
    """One module of a detector. Pixels are flat, and everything follows from the seed."""

    model: Model
    number: int
    shape: tuple[int, int]
    seed: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def positions(self) -> Array:
        """The centre of each pixel in metres. Fewer pixels sample the same area coarsely."""
        slow, fast = np.meshgrid(
            *(
                (np.arange(n) + 0.5) * full / n
                for n, full in zip(self.shape, self.model.shape, strict=True)
            ),
            indexing="ij",
        )
        if self.model.name == "agipd":
            quadrant, place = divmod(self.number, 4)
            sign = 1 if quadrant < 2 else -1
            x = _QUADRANTS[quadrant][0] + sign * (slow + slow // 64 * 2)
            y = _QUADRANTS[quadrant][1] - place * (128 + 29) - sign * fast
        elif self.model.name == "jungfrau":
            side, place = divmod(self.number - 1, 4)
            x, y = fast + (20, -1044)[side], slow + (place - 2) * 552 + 20
        else:  # Four by four modules around the beam, with gaps of 20 pixels.
            across, down = divmod(self.number, 4)
            x = fast + (across - 2) * (self.model.shape[1] + 20) + 10
            y = slow + (down - 2) * (self.model.shape[0] + 20) + 10
        return np.stack([x, y, np.zeros_like(x)], axis=-1) * self.model.pixel_size

    @functools.cached_property
    def defects(self) -> tuple[Array, Array]:
        """The hot and the dead pixels."""
        each = max(1, self.size // 2000)
        rng = np.random.default_rng([self.seed, 1, self.number])
        chosen = rng.choice(self.size, 2 * each, replace=False)
        return chosen[:each], chosen[each:]

    @functools.cached_property
    def mask(self) -> Array:
        mask = np.zeros(self.size, np.uint32)
        mask[self.defects[0]], mask[self.defects[1]] = HOT_BITS, DEAD_BITS
        return mask

    def weights(self) -> Array:
        """The rings, in whole parts of `PATTERN_UNIT`."""
        radius = np.linalg.norm(self.positions(), axis=-1).ravel() / self.model.pixel_size
        distance = radius - np.maximum(np.rint(radius / RING_PIXELS), 1) * RING_PIXELS
        weights = 2 + np.rint(30 * np.exp(-0.5 * (distance / 12) ** 2)).astype(np.int64)
        return np.where(self.mask, 0, weights)

    @functools.cached_property
    def lottery(self) -> Array:
        """Each pixel as often as its weight, so that a uniform draw places a photon."""
        return np.arange(self.size, dtype=np.int32).repeat(self.weights())

    def constant(self, name: str, stage: int, cell: int, at: Array | slice = _ALL) -> Array:
        """The ``offset``, ``noise``, ``gain`` or digital ``level`` of all or some good pixels."""
        which = ("offset", "noise", "gain", "level").index(name)
        typical = (LEVELS if name == "level" else getattr(self.model, name))[stage]
        start = (((self.number * 3 + stage) * 4 + which) * 1009 + cell) * 7919 % _DRAWS
        values: Array = _pool(self.seed, self.size)[1][start : start + self.size][at]
        values = values * np.float32(typical * (0.03, 0.1, 0.1, 0.02)[which])
        values += np.float32(typical)
        if at is not _ALL:
            return values
        hot, dead = self.defects
        if name == "offset":
            values[hot] += HOT_PHOTONS * self.model.gain[0] * np.sign(self.model.gain[stage])
        elif name == "noise":
            values[hot] *= 8
            values[dead] = 0
        return values

    def normal(self, rng: np.random.Generator) -> Array:
        """Standard normal noise: a random stretch of one long draw, as drawing anew is slow."""
        start = int(rng.random() * _DRAWS)
        return _pool(self.seed, self.size)[0][start : start + self.size]

    def respond(
        self,
        photons: Array | None,
        cell: int,
        stage: int,
        rng: np.random.Generator,
        *,
        raw: bool,
        held: bool,
    ) -> tuple[Array, Array]:
        """The signal, in ADU or else in photons, and the gain stage of each pixel.

        Pixels start in `stage`, and bright ones switch to a later stage unless they are `held`.
        """
        draw = self.normal(rng)

        def signal(stage: int, at: Array | slice) -> Array:
            values: Array = draw[at] * self.constant("noise", stage, cell, at)
            if photons is not None:
                gain = self.constant("gain", stage, cell, at)
                if not raw:
                    values /= gain
                values += photons[at].astype(np.float32) * gain if raw else photons[at]
            if raw:
                values += self.constant("offset", stage, cell, at)
            return values

        values, stages = signal(stage, _ALL), np.full(self.size, stage, np.uint8)
        if photons is not None and not held and photons.max() >= LEAST_SWITCH:
            for higher, least in enumerate(self.model.switch, 1):
                at = (photons >= least).nonzero()[0]
                values[at], stages[at] = signal(higher, at), higher
        if raw:
            return np.rint(values.clip(0, self.model.top, out=values)).astype(np.uint16), stages
        values[self.defects[0]] += HOT_PHOTONS
        return values, stages

    def encode(self, values: Array, stages: Array, cell: int, rng: np.random.Generator) -> Array:
        """A raw frame as the detector files it. JUNGFRAU's stages go in a key of their own."""
        if self.model.name == "agipd":
            return np.stack([values, self._digital(stages, cell, rng)])
        if self.model.name == "lpd":
            return np.asarray(values | (stages.astype(np.uint16) << LPD_GAIN_SHIFT))
        if self.model.name == "dssc":
            # Its 8 bits run from 1 to 256, and 256 is stored as 0.
            return np.asarray(np.maximum(values, 1) % 256, np.uint16)
        return values

    def _digital(self, stages: Array, cell: int, rng: np.random.Generator) -> Array:
        """AGIPD's second plane, whose level tells the gain stage."""
        least = int(stages.min())
        levels = self.constant("level", least, cell)
        for stage in range(least + 1, int(stages.max()) + 1):
            at = (stages == stage).nonzero()[0]
            levels[at] = self.constant("level", stage, cell, at)
        levels += self.normal(rng) * np.float32(20)
        return np.asarray(np.rint(levels), np.uint16)


@functools.lru_cache(maxsize=2)
def _pool(seed: int, size: int) -> tuple[Array, Array]:
    """Normal values, and uniform ones between -1 and 1."""
    rng = np.random.default_rng([seed, 0])
    normal = rng.standard_normal(_DRAWS + size, np.float32)
    return normal, rng.random(_DRAWS + size, np.float32) * 2 - 1
