"""The driver's part of a reduction: one reducer's states and pieces, from all shares so far."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from ..planning.groups import Census
from ..planning.plan import Pass
from ..reducers.base import About, Arrays
from ..reducers.state import Key, State
from .canvas import Canvas
from .pipeline import Part
from .sink import Outlet

if TYPE_CHECKING:
    import xarray


@dataclasses.dataclass(frozen=True)
class Piece:
    """Finished groups of one tile. `outputs` is None if they are on the canvas.

    For a sink, a piece is a share's receipt.
    """

    keys: list[Key]
    tile: int
    outputs: Arrays | None


class Total:
    """Merges the states of a reducer, or gathers its pieces if shares own its groups."""

    def __init__(
        self,
        census: Census,
        sweep: Pass,
        owned: bool,
        shared: bool,
        spare: float,
        outlet: Outlet | None = None,
    ) -> None:
        self.census = census
        self.tiles = sweep.tiles
        self.owned = owned or outlet is not None
        self.outlet = outlet
        self.unlabelled = 0
        self.states: dict[int, State] = {}
        self.pieces: list[Piece] = []
        self.canvas: Canvas | None = None
        self.shared = shared and not any(array.dtype.hasobject for array in census.blank.values())
        if owned and census.levels is not None:
            self.canvas = Canvas(census.levels, census.blank, self.shared)
        self._spare = spare

    def add(self, tile: int, part: Part) -> None:
        self.unlabelled += part.unlabelled
        if not self.owned:
            assert part.arrays is not None
            self.state(tile).merge(part.keys, part.arrays)
        elif self.canvas is None:
            self.pieces.append(Piece(part.keys, tile, part.arrays))
        else:
            if part.arrays is not None:
                self.canvas.paint(part.keys, self.tiles[tile], part.arrays)
            self.pieces.append(Piece(part.keys, tile, None))

    @property
    def receipts(self) -> list[Arrays]:
        return [piece.outputs for piece in self.pieces if piece.outputs is not None]

    def state(self, tile: int) -> State:
        if tile not in self.states:
            census, region = self.census, self.tiles[tile]
            feed = census.feed if region is None else census.feed.narrow(region, {})
            limit = census.state_bytes + census.kept_bytes + self._spare / len(self.tiles)
            rows = 0 if census.grows else int(census.rows.sum())
            self.states[tile] = feed.new_state(census.groups, rows, limit)
        return self.states[tile]

    def dataset(self, *, final: bool) -> xarray.Dataset:
        """The labelled result. Unless it is `final`, it shares no memory with work that goes on."""
        feed = self.census.feed
        if self.outlet is not None:
            return self.outlet.dataset(self.receipts, final)
        if feed.reducer.per_row:
            outputs, levels = self._rows()
        else:
            canvas = self._painted(final)
            outputs, levels = canvas.unfolded(), canvas.levels
        groups = {each.name: _plain(level) for each, level in zip(feed.labels, levels, strict=True)}
        dataset = feed.reducer.present(outputs, About(feed.lead.field, groups, feed.ids))
        for each in feed.labels:
            if each.column.field.units and each.name in dataset.coords:
                dataset[each.name].attrs.setdefault("units", each.column.field.units)
        return dataset

    def _painted(self, final: bool) -> Canvas:
        finished = [Piece(state.keys, tile, state.finish()) for tile, state in self.states.items()]
        pieces = self.pieces + finished
        canvas = self.canvas
        if canvas is None or not final:
            canvas = Canvas(
                self._levels([key for p in pieces for key in p.keys]), self.census.blank
            )
            if self.canvas is not None:
                for name, array in self.canvas.arrays.items():
                    canvas.arrays[name][...] = array
        painted: list[list[Key]] = [[] for _ in self.tiles]
        for piece in pieces:
            painted[piece.tile] += piece.keys
            if piece.outputs is not None:
                canvas.paint(piece.keys, self.tiles[piece.tile], piece.outputs)
        for keys, tile in zip(painted, self.tiles, strict=True):
            canvas.fill_rest(keys, tile)
        return canvas

    def _levels(self, keys: list[Key]) -> tuple[Array, ...]:
        census = self.census
        if census.levels is not None:
            return census.levels
        levels = tuple(
            np.array(sorted({key[axis] for key in keys}), each.column.field.dtype)
            if each.levels is None
            else each.levels
            for axis, each in enumerate(census.feed.labels)
        )
        size = math.prod(map(len, levels)) * sum(array.nbytes for array in census.blank.values())
        if size > census.output_bytes + 2 * self._spare:
            raise MemoryError(
                f"{census.feed.name!r} has {' × '.join(str(len(each)) for each in levels)} groups, "
                f"whose outputs take {format_bytes(size)}. Group by tm.Bins, or raise memory=."
            )
        return levels

    def _rows(self) -> tuple[Arrays, tuple[Array, ...]]:
        """The kept rows in the source's order, and each group's label along each dimension."""
        state = self.state(0)
        outputs = state.finish()
        order = np.lexsort((outputs["frame"], outputs["index"]))
        if (order[1:] < order[:-1]).any():
            outputs = {name: array[order] for name, array in outputs.items()}
        levels = tuple(
            np.array([key[axis] for key in state.keys], each.column.field.dtype)
            for axis, each in enumerate(self.census.feed.labels)
        )
        return outputs, levels


def _plain(labels: Array) -> Array:
    """Text as NumPy strings, which files can hold."""
    text = labels.dtype.hasobject and all(isinstance(label, str) for label in labels)
    return labels.astype(str) if text else labels
