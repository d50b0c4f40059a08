"""The interface of a reducer."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ..functors.columns.field import Field, Name
from ..functors.columns.program import Buffer, Op, Program
from ..functors.columns.recipe import Recorded
from ..functors.runtime.arrays import Array
from ..functors.runtime.garbage import collector_paused
from ..functors.runtime.public import suggests_options
from ..functors.steps.step import Step
from .combining import ExpectedOutputs

if TYPE_CHECKING:
    import xarray

Arrays = dict[str, Array]
Attributes = Mapping[Hashable, Any]  # Those of a dataset, as xarray types them.


@suggests_options()
@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of a reducer's state, as it is for a single group.

    The engine allocates it, with a first axis over the groups.

    Parameters
    ----------
    shape, dtype
        The shape and the type for one group.
    fill
        The value that stands for no rows.
    kept
        Whether the first axis runs over rows instead: those that `Reducer.update` returns.

    Examples
    --------
    >>> tm.Slot((512, 128), np.float32, fill=-np.inf).nbytes
    262144
    """

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64
    fill: Any = 0
    kept: bool = False

    @property
    def nbytes(self) -> int:
        """The bytes for one group, or for one kept row."""
        return Field(self.shape, np.dtype(self.dtype)).nbytes


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    """Rows for `Reducer.update`. Every array has one entry for each row, and must not be changed.

    Attributes
    ----------
    values
        The rows of the reducer's field. Masked values are NaN, or 0 in a type without NaN.
    mask
        For a type without NaN: true where a value is masked, or None if none is.
    group
        Each row's place along the first axis of the state.
    weights
        The rows' weights as float64, or None.
    index, frame
        The position of each row's train in the source, and the row's place in that train.
    beside
        The fields in the reducer's `needs` and `wants`, by those names. They are masked arrays
        or NaN where absent, and a wanted field that does not exist is left out.
    """

    values: Array
    mask: Array | None
    group: Array
    weights: Array | None
    index: Array
    frame: Array
    beside: Mapping[Name, Array]

    def masked(self) -> Array:
        """`values`, as a masked array if there is a `mask`."""
        return self.values if self.mask is None else np.ma.MaskedArray(self.values, self.mask)


@dataclasses.dataclass(frozen=True)
class About:
    """What a reducer needs to label its outputs.

    Attributes
    ----------
    field
        The reducer's field.
    groups
        The labels along each group dimension, in order.
    train_ids
        The source's train IDs, to look up an ``index``.
    """

    field: Field
    groups: Mapping[str, Array]
    train_ids: Array

    @suggests_options()
    def dataset(
        self,
        outputs: Mapping[str, Array],
        *,
        dims: Mapping[str, tuple[str, ...]] | None = None,
        coords: Mapping[str, Any] | None = None,
        units: Mapping[str, str | None] | None = None,
    ) -> xarray.Dataset:
        """Label arrays that begin with the group dimensions.

        Parameters
        ----------
        outputs
            The arrays, by name.
        dims
            The names of an output's remaining axes. By default, axes at the end that match the
            field's get its names, and the others are named after the output.
        coords
            Further coordinates, in any form that xarray takes.
        units
            The units of each output that has any.
        """
        variables = {}
        for name, array in outputs.items():
            own = (dims or {}).get(name)
            if own is None:
                own = self._axes(name, array.shape[len(self.groups) :])
            unit = (units or {}).get(name)
            variables[name] = ((*self.groups, *own), array, {"units": unit} if unit else {})
        used = {dim for variable in variables.values() for dim in variable[0]}
        labels = {dim: value for dim, value in self.field.coords.items() if dim in used}
        if self.field.modules is not None and self.field.axes[0] in used:
            labels[self.field.axes[0]] = np.array(self.field.modules)
        with collector_paused():
            import xarray

            return xarray.Dataset(variables, {**labels, **self.groups, **(coords or {})})

    def _axes(self, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        extra = len(shape) - len(self.field.shape)
        if extra >= 0 and shape[extra:] == self.field.shape:
            return (*(f"{name}_dim_{axis}" for axis in range(extra)), *self.field.axes)
        return tuple(f"{name}_dim_{axis}" for axis in range(len(shape)))


@suggests_options()
class Reducer(Recorded):
    """The base of all reducers. A subclass writes `state`, `update` and `merge`.

    Parameters
    ----------
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.
    weights
        A field with a weight for each row or train.

    Attributes
    ----------
    needs, wants
        Further fields for `Batch.beside`. `wants` holds keys such as ``"pulseId"``, which are
        looked for beside `field`.
    pixelwise
        A promise: each pixel is reduced on its own and alike, every output ends in the field's
        axes, and the bits do not depend on how the rows are cut into batches. The engine may
        then give the reducer one region of the field at a time.
    per_row
        Whether the outputs have one entry for each kept row, rather than one for each group.
    ordered
        Whether each share must be a run of whole trains, in order.
    by_train
        Whether each group must get its rows train after train, and all those of one train in one
        share. Unlike `ordered`, this leaves the engine free to split the work by group or region.

    Examples
    --------
    >>> class Negative(tm.Reducer):
    ...     def state(self, field):
    ...         return {"count": tm.Slot(field.shape, np.int64)}
    ...     def update(self, state, batch):
    ...         np.add.at(state["count"], batch.group, batch.values < 0)
    ...     def merge(self, state, other):
    ...         state["count"] += other["count"]
    >>> int(tm.reduce({"n": Negative()}, np.arange(-3, 5))["n"]["count"])
    3
    """

    needs: tuple[Name, ...] = ()
    wants: tuple[str, ...] = ()
    pixelwise = False
    per_row = False
    ordered = False
    by_train = False
    # Groupings whose labels arrive in `Batch.beside`, and make no dimension.
    _labels_beside: Mapping[str, object] = {}
    _only_added: tuple[str, ...] = ()  # Counts that `merge` adds up if it gets them.
    _unchosen_are = ""  # If set, the report counts the rows that `where` leaves out by this name.
    _outputs: ClassVar[ExpectedOutputs | None] = None  # What a built-in `combine_outputs` expects.

    def __init__(
        self,
        field: Name = "data",
        by: Any = None,
        *,
        where: Name | None = None,
        weights: Name | None = None,
    ) -> None:
        for option, name in (("field", field), ("where", where), ("weights", weights)):
            if not (name is None or isinstance(name, str | tuple)):
                raise TypeError(
                    f"{option}= takes the name of a field, not a {type(name).__name__}. Join the "
                    "values in first, as tm.trains({'data': ..., 'name': values})."
                )
        self.field = field
        self.by = by
        self.where = where
        self.weights = weights

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        """The reducer to run on these fields: a changed copy, if its state depends on `needs`."""
        return self

    def _after_modules(self, field: Field) -> tuple[Step, Reducer] | None:
        """A step that adds up over modules, and the reducer that does the rest with its sums.

        A reducer that has these needs no whole frames, so the steps before it stay in the cache.
        """
        return None

    def state(self, field: Field) -> Mapping[str, Slot]:
        """Declare the state of one group. Its fill values must stand for no rows."""
        raise NotImplementedError

    def update(self, state: Arrays, batch: Batch) -> Mapping[str, Array] | None:
        """Add a batch to the state, in place. Return one row for each row, for each kept slot."""
        raise NotImplementedError

    def _emit(
        self, program: Program, state: Arrays, values: Buffer, group: Array, update: Op
    ) -> None:
        """Add the op for rows that are all in one `group`, with no field beside them.

        The op `update` calls the method of that name, and serves whatever has no quicker way.
        """
        program.add(update)

    def merge(self, state: Arrays, other: Arrays) -> None:
        """Add a later state for the same groups to `state`, in place. Kept slots are not in it."""
        raise NotImplementedError

    def finish(self, state: Arrays, groups: int) -> Mapping[str, Array]:
        """The outputs, each with a first axis over the `groups`. By default, the state itself.

        With kept slots, `state` also has each kept row's ``group``, ``index`` and ``frame``.
        """
        return state

    def _finish_into(self, state: Arrays, outputs: Arrays) -> bool:
        """Do as `finish`, but into contiguous `outputs`, or tell that there is no such way."""
        return False

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        """Label the outputs, whose first axis has been unfolded into the group dimensions."""
        return about.dataset(outputs)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        """The outputs over the rows of two results together. `trainmap.combine` needs this rule.

        It belongs to the class, since a result that was saved has no reducer. A subclass inherits
        it, unless it overrides `merge`, `finish` or `present`.

        Parameters
        ----------
        first, second
            The outputs of the two datasets, over the same groups. A group that one of them lacks
            is zeros there, and keeps the other's outputs whatever the rule gives.
        attrs
            The first dataset's attributes. `present` can put there what the rule must know.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 200
        given = {k: v for k, v in vars(self).items() if v is not None and not k.startswith("_")}
        arguments = ", ".join(f"{key}={brief.repr(value)}" for key, value in given.items())
        return f"{type(self).__name__}({arguments})"
