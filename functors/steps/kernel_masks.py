"""The masks of the images that a kernel returns. It has had the stored values, bad ones too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import ALL_BITS, Field, Name
from ..columns.masks import (
    MASK,
    Gaps,
    any_mask,
    flags_like,
    heeding_masks,
    is_label,
    mask_beside,
    valid_column,
    with_own_masks,
)
from ..columns.objects import Rows, as_array
from ..columns.valid import as_words
from ..runtime.arrays import Array, concatenate, starts
from .gaps import may_be_image, with_own_gaps
from .mixed_rows import muted
from .outputs import Outputs, Results
from .pixel_paths import IN_PLACE, NO_PATHS, TRIAL_BYTES_FOR_A_PIXEL, UNKNOWN, Paths, Trial
from .rearrange import WhenRead

# Runs the kernel on these items in place of the selected trains', as `KernelCall.run_on` does.
RunOn = Callable[[list[Any], Selection], list[Any]]


# The paths to each output, by its key, from each field with bad pixels that it may be made of.
Images = dict[tuple[Name | None, Name], Paths]


def _likeliest(given: Bundle, key: Name | None, field: Field) -> Name | None:
    """The field that an output replaces, or else the main one, if it may be made of that."""
    main = given.find("data") or next(iter(given.visible), None)
    names = [name for name in (key, main) if name is not None and name in given.visible]
    names.sort(key=lambda name: given.columns[name].field.shape != field.shape)
    if names and may_be_image(key, field, given.columns[names[0]].field):
        return names[0]
    return None


def trace_images(given: Bundle, outputs: Outputs, run: RunOn, probe: Prober, held: int) -> Images:
    """Try the kernel on a few trains, as it may move the pixels of each in another way.

    `held` is the memory for the trains that it then gets and returns.
    """
    fields = {name: valid_column(given, name).field for name in given.visible if not is_label(name)}
    # Unless a trial shows more, only the likeliest field gives its mask to an image of its shape.
    guesses: Images = {}
    for key, field in outputs.items():
        for name, own in fields.items():
            if own.has_gaps and may_be_image(key, field, own):
                is_alike = name == _likeliest(given, key, field) and own.shape == field.shape
                guesses[key, name] = IN_PLACE if is_alike else NO_PATHS
    if not guesses:
        return {}
    pixels = max(max(outputs[key].size, fields[name].size) for key, name in guesses)
    trace = functools.partial(_trace, given, outputs, run, held + TRIAL_BYTES_FOR_A_PIXEL * pixels)
    trains = given.present().nonzero()[0]
    images = probe(functools.partial(trace, guesses), given, trains) or guesses
    followed = {pair: paths for pair, paths in images.items() if paths.kind in ("stay", "move")}
    others = sorted({1, len(trains) // 2, len(trains) - 1} - {0, len(trains)})
    if followed and others:
        differing = functools.partial(_differing, trace, followed)
        images |= probe(differing, given, trains[others]) or {}
    return images


def _differing(
    trace: Callable[[Images, Selection], Images | None], known: Images, train: Selection
) -> Images | None:
    """The paths that are not the `known` ones in this train, and so unknown, if there are any."""
    try:
        found = trace(known, train) or {}
    except Exception:  # The real work will tell, unless it leaves this train out.
        return None
    return {pair: UNKNOWN for pair in found if not found[pair].agrees_with(known[pair])} or None


def _trace(
    given: Bundle, outputs: Outputs, run: RunOn, size: int, guesses: Images, train: Selection
) -> Images | None:
    """The images' paths in one train, unless it lacks the frames or the kernel gives no rows."""
    train.scope.claim(size)
    [item] = given.items_to_copy(train)
    on_rows = functools.partial(_run_with, given, run, item, train)
    with muted():
        if isinstance(item, Gap) or not any(map(len, on_rows({}).values())):
            return None
    found = {}
    for origin in dict.fromkeys(name for _, name in guesses):
        mask = mask_beside(given, origin)
        names = [name for name in (origin, mask) if name is not None and name in given.visible]
        rows = {name: train.get(given.columns[name]).array for name in names}
        if not all(map(len, rows.values())):
            continue
        trial = Trial(on_rows, rows, origin, _tells(given, origin))
        for key in (key for key, name in guesses if name == origin):
            shape, guess = outputs[key].shape, guesses[key, origin]
            paths = NO_PATHS if guess.of_stack else trial.paths(key, shape, guess)
            if paths.kind == "none":
                paths = trial.paths_from_stack(key, shape)
            elif outputs[key].framed:
                paths = trial.for_all_rows(key, paths)
            elif paths is not guess:
                paths = trial.for_whole_train(key, paths)
            found[key, origin] = paths
    return guesses | found if found else None


def _tells(given: Bundle, name: Name) -> list[Name]:
    """The fields that show the kernel all the bad pixels, if any do."""
    field, mask = given.columns[name].field, mask_beside(given, name)
    if _has_unseen(given, name) or (mask is not None and mask not in given.visible):
        return []
    return [each for each in (name if field.has_gaps else None, mask) if each is not None]


def _has_unseen(given: Bundle, name: Name) -> bool:
    """Whether the field has fixed bad pixels or a valid range, which no kernel gets."""
    return valid_column(given, name, by_row=False) is not given.columns[name]


def _run_with(
    given: Bundle, run: RunOn, item: Any, train: Selection, changed: Mapping[Name, Array]
) -> Results:
    for name, rows in changed.items():
        value = rows if given.columns[name].field.framed else rows[0]
        if given.form == "bare":
            item = value
        elif given.form == "nested" and not isinstance(name, str):
            item = {**item, name[0]: {**item[name[0]], name[1]: value}}
        else:
            item = {**item, name: value}
    [made] = run([item], train)
    results = {}
    for key, value in ({} if isinstance(made, Gap) else made).items():
        results[key] = as_array(value.array) if isinstance(value, Rows) else as_array(value)[None]
    return results


def _followed(images: Images, key: Name | None) -> dict[Name, Paths]:
    """The fields whose bad pixels an output does not show by itself."""
    return {
        name: paths for (own, name), paths in images.items() if own == key and paths.kind != "none"
    }


def described(given: Bundle, key: Name | None, field: Field, images: Images) -> Field:
    """An output's field. It keeps the bits and fixed bad pixels of one whose places it has."""
    followed = _followed(images, key)
    if len(followed) == 1:
        [(origin, paths)] = followed.items()
        own = given.columns[origin].field
        bad_pixels = own.bad_pixels if paths.keeps_places else None
        return dataclasses.replace(field, bad_pixels=bad_pixels, mask_bits=own.mask_bits or None)
    if followed:
        return field
    if any(own == key for own, _ in images):
        return with_own_gaps(field)
    if (likeliest := _likeliest(given, key, field)) is not None:  # It may be taken as stored.
        return dataclasses.replace(field, mask_bits=given.columns[likeliest].field.mask_bits)
    return field


def with_masks(
    made: Bundle,
    given: Bundle,
    returned: Collection[Name],
    images: Images,
    call: Column,
    results: Callable[[Selection], list[Any]],
) -> Bundle:
    """The kernel's bundle, with the mask of each image's own rows beside it."""
    masks: dict[Name, Column] = {}
    for key in dict.fromkeys(key for key, _ in images):
        name, followed = key or "data", _followed(images, key)
        field, parts = made.columns[name].field, []
        for origin, paths in followed.items():
            own = given.columns[origin].field
            mask: Column | None = Gaps(valid_column(given, origin))
            if len(followed) == 1:
                mask = _not_in_field(given, origin, paths, made.sibling(name, MASK) in returned)
            is_same_row = len(followed) == 1 and not field.framed and not own.framed
            if mask is not None and not (paths.keeps_places and is_same_row):
                read = functools.partial(_masks_of_rows, results, key, mask, own.mask_bits, paths)
                kind = np.bool_ if mask.field.dtype == bool else np.uint32
                mask = WhenRead(read, [call, mask], flags_like(field, kind))
            parts += [] if mask is None else [mask]
        if parts:
            masks[name] = any_mask(parts)
    return heeding_masks(with_own_masks(made, masks), returned)


def _not_in_field(given: Bundle, origin: Name, paths: Paths, is_replaced: bool) -> Column | None:
    """The bad pixels that `described` does not pass on. The kernel may replace the stored mask."""
    own, found = given.columns[origin].field, mask_beside(given, origin)
    reasons = [] if found is None or is_replaced else [given.columns[found]]
    is_unlisted = own.has_gaps or own.valid_range is not None
    if is_unlisted or (not paths.keeps_places and _has_unseen(given, origin)):
        reasons.append(Gaps(valid_column(given, origin, by_row=False)))
    return any_mask(reasons) if reasons else None


def _masks_of_rows(
    results: Callable[[Selection], list[Any]],
    key: Name | None,
    mask: Column,
    bits: int | None,
    paths: Paths,
    selection: Selection,
) -> Values:
    """A row that is no known frame lacks each pixel that is bad in any frame of its train."""
    stored, had = selection.get(mask)
    words, first = np.ma.filled(stored, True), starts(had)
    if mask.field.dtype != bool:  # Plain flags stay a quarter of the size.
        words = as_words(stored) & np.uint32(bits or ALL_BITS)
    parts, counts = [paths.follow(words[:0])], np.zeros(len(selection), np.int64)
    for entry, result in enumerate(results(selection)):
        made = None if isinstance(result, Gap) else result.get(key)
        if made is None:
            continue
        own, count = words[first[entry] : first[entry] + had[entry]], 1
        if isinstance(made, Rows):
            count = len(np.asanyarray(made.array))
            if made.frames is not None and count and mask.field.framed:
                frames = made.frames
                own = own[frames if isinstance(frames, slice) else np.asarray(frames)]
        counts[entry] = count
        parts.append(paths.follow(own) if len(own) == count else paths.follow_train(own, count))
    return Values(concatenate(parts), counts)
