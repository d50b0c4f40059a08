"""The masks of the images that a kernel returns. It has had the stored values, bad ones too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Gap, Selection, Values
from ..columns.field import Field, Name
from ..columns.masks import (
    MASK,
    AnyMask,
    Gaps,
    flags_like,
    heeding_masks,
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
from .pixel_paths import IN_PLACE, NO_PATHS, UNKNOWN, Paths, Trial
from .rearrange import WhenRead

# Runs the kernel on these items in place of the selected trains', as `KernelCall.run_on` does.
RunOn = Callable[[list[Any], Selection], list[Any]]


class Image(NamedTuple):
    """An output whose pixels come by these `paths` from those of the field `origin`."""

    origin: Name
    paths: Paths


Images = dict[Name | None, Image]


def _origin(given: Bundle, key: Name | None, field: Field) -> Name | None:
    """The field that an output is made of: the one that it replaces, or else the main one."""
    main = given.find("data") or next(iter(given.visible), None)
    names = [name for name in (key, main) if name is not None and name in given.visible]
    names.sort(key=lambda name: given.columns[name].field.shape != field.shape)
    if names and field.shape and may_be_image(key, field, given.columns[names[0]].field):
        return names[0]
    return None


def trace_images(given: Bundle, outputs: Outputs, run: RunOn, probe: Prober) -> Images:
    """Try the kernel on a few trains, as it may move the pixels of each in another way."""
    guesses = {}
    for key, field in outputs.items():
        origin = _origin(given, key, field)
        if origin is not None and valid_column(given, origin).field.has_gaps:
            is_alike = field.shape == given.columns[origin].field.shape
            guesses[key] = Image(origin, IN_PLACE if is_alike else NO_PATHS)
    if not guesses:
        return {}
    trains, trace = given.present().nonzero()[0], functools.partial(_trace, given, outputs, run)
    images = probe(functools.partial(trace, guesses), given, trains) or guesses
    followed = {key: each for key, each in images.items() if each.paths.kind in ("stay", "move")}
    others = sorted({1, len(trains) // 2, len(trains) - 1} - {0, len(trains)})
    if followed and others:
        differing = functools.partial(_differing, trace, followed)
        for key in probe(differing, given, trains[others]) or ():
            images[key] = Image(images[key].origin, UNKNOWN)
    return images


def _differing(
    trace: Callable[[Images, Selection], Images | None], known: Images, train: Selection
) -> list[Name | None] | None:
    """The images whose paths in this train are not the `known` ones, if there are any."""
    try:
        found = trace(known, train) or {}
    except Exception:  # The real work will tell, unless it leaves this train out.
        return None
    return [key for key in found if not found[key].paths.agrees_with(known[key].paths)] or None


def _trace(
    given: Bundle, outputs: Outputs, run: RunOn, guesses: Images, train: Selection
) -> Images | None:
    """The images' paths in one train, unless it lacks the frames or the kernel gives no rows."""
    [item] = given.items(train)
    on_rows = functools.partial(_run_with, given, run, item, train)
    with muted():
        if isinstance(item, Gap) or not any(map(len, on_rows({}).values())):
            return None
    trials: dict[Name, Trial] = {}
    found = {}
    for key, (origin, guess) in guesses.items():
        if origin not in trials:
            mask = mask_beside(given, origin)
            names = [name for name in (origin, mask) if name is not None and name in given.visible]
            rows = {name: train.get(given.columns[name]).array for name in names}
            if not all(map(len, rows.values())):
                return None
            trials[origin] = Trial(on_rows, rows, origin, _tells(given, origin))
        shape = outputs[key].shape
        paths = NO_PATHS if guess.of_stack else trials[origin].paths(key, shape, guess)
        if paths.kind == "none":
            paths = trials[origin].paths_from_stack(key, shape)
        found[key] = Image(origin, paths)
    return found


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


def described(given: Bundle, key: Name | None, field: Field, images: Images) -> Field:
    """An output's field, with the bits and any fixed bad pixels of the one that it was made of."""
    origin = _origin(given, key, field)
    if origin is None:
        return field
    own = given.columns[origin].field
    if key not in images:
        return dataclasses.replace(field, mask_bits=own.mask_bits)
    if images[key].paths.kind == "none":
        return with_own_gaps(field)
    bad_pixels = own.bad_pixels if images[key].paths.keeps_places else None
    return dataclasses.replace(field, bad_pixels=bad_pixels, mask_bits=own.mask_bits or None)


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
    for key, (origin, paths) in images.items():
        name = key or "data"
        field, own = made.columns[name].field, given.columns[origin].field
        found, has_own_mask = mask_beside(given, origin), made.sibling(name, MASK) in returned
        reasons = [] if found is None or has_own_mask else [given.columns[found]]
        is_unlisted = own.has_gaps or own.valid_range is not None
        if is_unlisted or (not paths.keeps_places and _has_unseen(given, origin)):
            reasons.append(Gaps(valid_column(given, origin, by_row=False)))
        if paths.kind == "none" or not reasons:
            continue
        mask = reasons[0] if len(reasons) == 1 else AnyMask(reasons)
        if paths.keeps_places and not field.framed and not own.framed:
            masks[name] = mask
        else:
            read = functools.partial(_masks_of_rows, results, key, mask, own.mask_bits, paths)
            masks[name] = WhenRead(read, [call, mask], flags_like(field, np.uint32))
    return heeding_masks(with_own_masks(made, masks), returned)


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
    words, first = as_words(stored), starts(had)
    if bits:
        words = words & np.uint32(bits)
    parts, counts = [words[:0]], np.zeros(len(selection), np.int64)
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
        if len(own) != count:
            own = np.broadcast_to(np.bitwise_or.reduce(own), (count, *words.shape[1:]))
        counts[entry] = count
        parts.append(own)
    return Values(paths.follow(concatenate(parts)), counts)
