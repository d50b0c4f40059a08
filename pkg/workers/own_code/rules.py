"""Telling from a function's uses of something whether it is a result, and whether they race."""

from __future__ import annotations

from collections.abc import Sequence

from .spans import Trains, trains_meet
from .values import Role, Use, UseKind, Value

CHANGES = (UseKind.WRITE, UseKind.ADD, UseKind.MAY_ADD, UseKind.GROW)


def is_working_space(uses: Sequence[Use]) -> bool:
    """Whether these uses of one thing leave nothing in it that the caller could want.

    That holds for scratch space, which each train overwrites and then reads. It also holds for a
    memo or a handle, which is looked for, filled with what does not depend on the train, and read.
    """
    overwritten: list[Value] = []
    was_asked = has_old_values = is_filled = is_used = False
    for use in uses:
        if use.kind not in CHANGES:
            was_asked = True
            if use.kind is not UseKind.ASK:
                is_used |= is_filled or bool(overwritten)
                has_old_values |= not overwritten
        elif any(_covers(place, use.place) for place in overwritten):
            is_used &= use.kind is UseKind.WRITE  # Reading it for a sum into itself does not count.
        elif use.kind is not UseKind.WRITE:
            return False
        elif was_asked and not overwritten and _follows_from_key(use):
            is_used |= has_old_values
            is_filled, has_old_values = True, False
        elif has_old_values or _moves_with_train(use.place):
            return False
        else:
            overwritten.append(use.place)
    return is_used


def _follows_from_key(use: Use) -> bool:
    """Whether all that the written value takes from the train is in the key as well."""
    in_key = tuple(Value.made_of(use.place.keys).from_train)
    return all(origin.startswith(in_key) for origin in use.value.from_train)


def _moves_with_train(place: Value) -> bool:
    """Whether trains write to different places. A slice may end where the train's data does."""
    return any(
        origin.startswith("index") or key.role is not Role.SLICE
        for key in place.keys
        for origin in key.from_train
    )


def _covers(written: Value, later: Value) -> bool:
    """Whether a later place may lie within a written one: ``x[0]`` does not hold ``x[1]``."""
    fixed = [(axis, key) for axis, key in enumerate(written.keys) if type(key.known) in (int, str)]
    return all(
        axis >= len(later.keys)
        or type(later.keys[axis].known) not in (int, str)
        or later.keys[axis].known == key.known
        for axis, key in fixed
    )


def is_own_place(place: Value) -> bool:
    """Whether no other worker can mean this place."""
    return any(key.role in (Role.INDEX, Role.WORKER) for key in place.keys)


def _is_apart(place: Value, sums: Sequence[Value], trains: Trains) -> bool:
    """Whether along some axis no other train adds to this place, here or in the other `sums`."""
    alike = [
        other for other in sums if _covers(place, other) and len(other.keys) == len(place.keys)
    ]
    for axis, key in enumerate(place.keys):
        meet = (
            trains_meet([other.keys[axis] for other in alike], trains) if key.from_train else None
        )
        if meet is False or (meet is None and key.role in (Role.INDEX, Role.WORKER)):
            return True
    return False


def racing_sum(uses: Sequence[Use], kinds: Sequence[UseKind], trains: Trains) -> Use | None:
    """The first of these uses of one thing that adds to a place which other workers add to."""
    sums = [use.place for use in uses if use.kind in kinds]
    has_filled_own_place = False
    for use in uses:
        if use.kind is UseKind.WRITE:
            origins = Value.made_of(use.place.keys).from_train
            has_filled_own_place |= any(origin.startswith("index") for origin in origins)
        if use.kind in kinds and not _is_apart(use.place, sums, trains):
            finishes_own_place = has_filled_own_place and _moves_with_train(use.place)
            if not finishes_own_place:
                return use
    return None


def repeated_sum(uses: Sequence[Use]) -> Use | None:
    """The first use that adds the train's data to something, which a second run would add again."""
    if any(use.kind is UseKind.WRITE for use in uses):  # It is set back each time.
        return None
    for use in uses:
        if use.kind is UseKind.ADD and any(each.startswith("data") for each in use.value.origins):
            return use
    return None
