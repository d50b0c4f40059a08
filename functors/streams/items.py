"""The steps on fields, for one item of a stream.

An item is plain data: a bare value, a dict of fields, or a dict of such dicts as a run gives.
The rules for names are those of `columns.names`, as for a functor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..columns.field import Name
from ..columns.names import FieldError, Names, check_unused, joined_names, renamed
from ..columns.objects import Rows
from ..columns.source import Kernel, TrainId
from ..runtime.buffers import private_copy
from ..steps.filter import is_kept

Aliases = Mapping[Name, Name]


def as_fields(data: object) -> Mapping[Any, Any]:
    """An item's data as a dict. A bare value is the field ``"data"``."""
    return data if isinstance(data, Mapping) else {"data": data}


def resolve(data: object, field: Name | None, aliases: Aliases) -> Name:
    """The field of an item that a user means."""
    fields = as_fields(data)
    if isinstance(field, tuple) and field[0] in fields:
        # A run's item leaves out the keys that its train lacks.
        keys = [(field[0], key) for key in as_fields(fields[field[0]])]
        return Names(keys).find(field) or field
    # After a user's function no table of aliases is at hand, but a join's two rules still hold.
    implied: dict[Name, Name] = {}
    if isinstance(field, str):
        lone = field.removesuffix(".data")
        implied[field] = lone if lone in fields else f"{field}.data"
    wanted = field or "data"
    alias = aliases.get(wanted)
    if wanted not in fields and isinstance(alias, tuple) and alias[0] in fields:
        return alias
    return Names(fields, aliases={**implied, **aliases}).resolve(field)


def value_of(data: object, name: Name) -> Any:
    """The value of a field that `resolve` has found, or None if the train lacks it."""
    fields = as_fields(data)
    return fields[name] if name in fields else fields[name[0]].get(name[1])


def _put(fields: dict[Any, Any], name: Name, value: object) -> None:
    if isinstance(name, tuple):
        fields[name[0]] = {**fields.get(name[0], {}), name[1]: value}
    else:
        fields[name] = value


def _kept(value: object) -> object:
    """A value that stays as it is, even if the kernel fills the same array for the next item."""
    return private_copy(value.array if isinstance(value, Rows) else value)


# Each of these is a kernel once its first arguments are given. None drops the item.


def apply(kernel: Kernel, index: int, train_id: TrainId, data: object) -> object:
    value = kernel(index, train_id, private_copy(data))
    if isinstance(value, Mapping):
        return {**as_fields(data), **{name: _kept(each) for name, each in value.items()}}
    return _kept(value)


def apply_field(
    function: Callable[[Any], object],
    field: Name | None,
    aliases: Aliases,
    index: int,
    train_id: TrainId,
    data: object,
) -> object:
    name = resolve(data, field, aliases)
    old = value_of(data, name)
    if old is None:
        return data
    new = _kept(function(old))
    if new is None or not isinstance(data, Mapping):
        return new
    fields = dict(data)
    _put(fields, name, new)
    return fields


def keep_if(
    predicate: Kernel,
    field: Name | None,
    aliases: Aliases,
    index: int,
    train_id: TrainId,
    data: object,
) -> object:
    tested = data if field is None else value_of(data, resolve(data, field, aliases))
    if tested is not None and is_kept(predicate(index, train_id, private_copy(tested))):
        return data
    return None


def select(
    fields: Sequence[Name], aliases: Aliases, index: int, train_id: TrainId, data: object
) -> object:
    names = [resolve(data, field, aliases) for field in fields]
    if not isinstance(data, Mapping):
        return data
    values = {name: value_of(data, name) for name in names}
    if all(value is None for value in values.values()):
        return None
    chosen: dict[Any, Any] = {}
    for name, value in values.items():
        _put(chosen, name, value)
    return chosen


def rename(
    names: Mapping[Name, str], aliases: Aliases, index: int, train_id: TrainId, data: object
) -> object:
    fields = as_fields(data)
    changes: dict[Name, Name] = {resolve(data, old, aliases): new for old, new in names.items()}
    if not all(old in fields for old in changes):
        raise FieldError("Rename a (source, key) field before the step that makes the stream.")
    if not isinstance(data, Mapping) and changes.get("data", "data") == "data":
        return data
    return dict(zip(renamed(list(fields), changes), fields.values(), strict=True))


def with_id(name: str, index: int, train_id: TrainId, data: object) -> object:
    check_unused(name, as_fields(data), "Give with_ids() another name.")
    return {**as_fields(data), name: train_id}


def with_label(name: str, label: object, index: int, train_id: TrainId, data: object) -> object:
    check_unused(name, as_fields(data), "Give label= another name.")
    return {**as_fields(data), name: label}


def side_by_side(items: Mapping[str, object]) -> dict[str, object]:
    """The data of one item from each of several sources, named as in a join."""
    fields = {key: as_fields(data) for key, data in items.items()}
    changes, _ = joined_names({key: Names(own) for key, own in fields.items()})
    return {changes[key][name]: value for key in fields for name, value in fields[key].items()}
