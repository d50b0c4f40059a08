"""Which rows of several sources belong to the same pulse.

One source is the reference, mostly the detector. Each of its frames looks for its partner in each
other source. In an outer join, the rows that no frame has found then become frames of their own.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from ..columns.align import beside
from ..columns.column import Column, Selection
from ..columns.identity import NO_PLACE
from ..columns.keys import NO_KEY, Keys, as_keys, find, repeats
from ..errors import DataError
from ..runtime.arrays import Array, expand, starts
from .slots import Slots, slots_at


@dataclasses.dataclass(frozen=True, eq=False)
class Partner:
    """A source whose rows are paired with the frames of the reference.

    Attributes
    ----------
    rows
        A column that tells how many rows it has.
    keys, frame_keys
        The numbers that must be equal: its own, and those of the frames.
    by_id
        Whether these are pulse IDs, or else places.
    """

    key: str
    rows: Column
    keys: Column
    frame_keys: Column
    by_id: bool
    slots: Slots | None

    def is_pulse(self, keys: Keys) -> Array:
        """Flags its rows, except those without a place, which are padding."""
        flags: Array = self.by_id | (keys.values != NO_KEY)
        return flags

    def numbered_as(self, other: Partner) -> bool:
        """Whether equal keys of the two mean the same pulse."""
        return self.by_id == other.by_id and self.slots is other.slots


class Pairs(NamedTuple):
    """The frames of the join in some trains.

    Attributes
    ----------
    rows
        For the reference and then each partner, its row for each frame, or -1.
    places, pulse_ids
        The identity of each frame.
    unpaired
        For each source, how many of its rows lack a partner, whether they are kept or not.
    """

    counts: Array
    rows: Array
    places: Array
    pulse_ids: Array
    unpaired: Array


class _Frames(NamedTuple):
    """Frames on their way into `Pairs`. `key` is the number by which the first partner goes."""

    train: Array
    rows: Array
    places: Array
    pulse_ids: Array
    key: Array

    def only(self, which: Array) -> _Frames:
        return _Frames(*(array[..., which] for array in self))

    def having(self, sources: list[int] | slice) -> _Frames:
        """The frames that have a row in each of these sources."""
        return self.only(np.asarray((self.rows[sources] >= 0).all(axis=0)))


@dataclasses.dataclass(frozen=True, eq=False)
class Pairing:
    """The reference, with its `places` and `pulse_ids`, and its partners.

    `needed` lists the sources, counted from the reference as 0, without which a frame is left out.
    """

    ids: Array
    key: str
    places: Column
    pulse_ids: Column | None
    partners: tuple[Partner, ...]
    needed: tuple[int, ...]

    @property
    def adds_frames(self) -> bool:
        """Whether the join may have frames that the reference lacks."""
        return 0 not in self.needed

    @property
    def inputs(self) -> list[Column]:
        columns = [self.places]
        for partner in self.partners:
            columns += [partner.rows, partner.keys, partner.frame_keys]
        if self.adds_frames and self.pulse_ids is not None:
            columns.append(self.pulse_ids)
        return columns

    def pairs(self, selection: Selection) -> Pairs:
        """The frames of the join in these whole trains."""
        return selection.once(self, self._pairs)

    def _pairs(self, selection: Selection) -> Pairs:
        listed = [self._keys(partner.keys, partner.rows, selection) for partner in self.partners]
        frames = self._of_reference(selection, listed)
        if self.adds_frames:
            for number in range(len(self.partners)):
                extra = self._left_over(number, frames, listed, selection)
                frames = _Frames(
                    *(np.concatenate(pair, -1) for pair in zip(frames, extra, strict=True))
                )
            frames = frames.only(self._order(frames))
        unpaired = self._unpaired(frames, listed, selection)
        frames = frames.having(list(self.needed))
        counts = np.bincount(frames.train, minlength=len(selection))
        return Pairs(counts, frames.rows, frames.places, frames.pulse_ids, unpaired)

    def _keys(self, column: Column, rows: Column, selection: Selection) -> Keys:
        """A column's key for each of the `rows`, even in a train where it has none."""
        counts = selection.get(rows).counts
        values = beside(selection, counts, column, self.ids, ("frames", "pulseId"))
        return Keys(expand(counts)[0], as_keys(values))

    def _of_reference(self, selection: Selection, listed: list[Keys]) -> _Frames:
        places, counts = selection.get(self.places)
        train, row = expand(counts)
        rows, keys = [row], []
        for partner, own in zip(self.partners, listed, strict=True):
            wanted = self._keys(partner.frame_keys, self.places, selection)
            if partner.slots is not None:
                train_ids = self.ids[selection.index[train]]
                wanted = Keys(train, slots_at(partner.slots, wanted.values, train_ids))
            keys.append(wanted.values)
            rows.append(self._rows_of(partner, own, wanted, selection))
        pulse_ids = np.full(len(row), NO_KEY)
        if self.adds_frames and self.pulse_ids is not None:
            pulse_ids = self._keys(self.pulse_ids, self.places, selection).values
        return _Frames(train, np.stack(rows), places, pulse_ids, keys[0])

    def _rows_of(self, partner: Partner, own: Keys, wanted: Keys, selection: Selection) -> Array:
        """The position in its train of the partner's row with each wanted key, or -1."""
        row = expand(selection.get(partner.rows).counts)[1]
        if all(map(np.array_equal, own, wanted)):
            # Nothing is to be looked up, so keys may even repeat, as those of LPD's gain stages do.
            return np.where(own.values == NO_KEY, -1, row)
        twice = repeats(own)
        if twice.any():
            at = int(twice.argmax())
            raise DataError(
                f"Train {self.ids[selection.index[own.train[at]]]} of {partner.key!r} has the "
                f"{'pulseId' if partner.by_id else 'pulseIndex'} {own.values[at]} more than once, "
                f"so the frames of {self.key!r} cannot find their partners."
            )
        found: Array = np.append(row, -1)[find(wanted, own)]
        return found

    def _left_over(
        self, number: int, frames: _Frames, listed: list[Keys], selection: Selection
    ) -> _Frames:
        """The rows of a partner that no frame has found, as frames of their own."""
        partner = self.partners[number]
        counts = selection.get(partner.rows).counts
        unused = ~_used(frames.train, frames.rows[number + 1], counts)
        unused &= partner.is_pulse(listed[number])
        keys = listed[number].only(unused)
        rows = np.full((len(frames.rows), len(keys.values)), -1)
        rows[number + 1] = expand(counts)[1][unused]
        for later, other in enumerate(self.partners):
            if later > number and other.numbered_as(partner):
                rows[later + 1] = self._rows_of(other, listed[later], keys, selection)
        unknown = np.full(len(keys.values), NO_KEY)
        is_place = not partner.by_id and partner.slots is None
        places = keys.values if is_place else np.full(len(unknown), NO_PLACE)
        return _Frames(
            keys.train, rows, places, keys.values if partner.by_id else unknown, keys.values
        )

    def _order(self, frames: _Frames) -> Array:
        """By pulse if all frames are numbered alike. Otherwise the added ones come last."""
        first = self.partners[0]
        if self.needed:  # A left join keeps the order of its first source.
            return np.lexsort([frames.rows[self.needed[0]], frames.train])
        if first.slots is None and all(other.numbered_as(first) for other in self.partners):
            return np.lexsort([frames.key, frames.train])
        return np.argsort(frames.train, kind="stable")

    def _unpaired(self, frames: _Frames, listed: list[Keys], selection: Selection) -> Array:
        pulses = [selection.get(self.places).counts.sum()]
        columns = [self.places]
        for partner, keys in zip(self.partners, listed, strict=True):
            pulses.append(partner.is_pulse(keys).sum())
            columns.append(partner.rows)
        complete = frames.having(slice(None))
        used = [
            _used(complete.train, rows, selection.get(column).counts).sum()
            for column, rows in zip(columns, complete.rows, strict=True)
        ]
        return np.subtract(pulses, used)


def _used(train: Array, rows: Array, counts: Array) -> Array:
    """For each row of a source with these counts, whether some frame has it."""
    used = np.zeros(counts.sum(), bool)
    used[(starts(counts)[train] + rows)[rows >= 0]] = True
    return used
