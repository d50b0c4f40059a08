"""What earlier releases recorded of the sources."""

from __future__ import annotations

from ...functors.h5 import dataset, live, stack
from ...functors.sources import chunks, join, join_order, labelled, memory, packed, pasha, written
from ...functors.sources.euxfel import cells, contested, frame_labels, modules
from ...functors.sources.zarr.store import ZarrStore
from ..declared import declare

declare(dataset.NamedDataset, "Part", derived="_link_stamp _reader checks depth learnt owner")
declare(live.LivePart, "LivePart", derived="dataset only_in")
declare(stack._Expected, "Expected", "dtype origin shape")
declare(
    stack.Stack,
    "Stack",
    "_ends _files chunk_rows dtype lengths offsets parts shape",
    derived="chunk_shape",
)
declare(
    chunks.ChunkStore,
    "ChunkStore",
    "_fields _names _recent chunk_rows first folder key",
)
declare(
    cells.Cells,
    "Cells",
    "cells chunk_rows compressed coupled trains",
    found={"coupled": "multi_row_chunks"},
    derived="packed",
)
declare(contested.ContestedStack, "ContestedStack", derived="reasons")
declare(frame_labels.AgreedLabels, "FromAnyModule", "stages", derived="parts ids about")
declare(frame_labels.GainStage, "GainStage", "stages")
declare(modules.Modules, "Modules", "blank complete")
declare(modules.Absence, "Absence", "absent")
declare(modules.MaskedOut, "MaskedOut", "bits value")
declare(
    join._joined,
    "_joined",
    "ids keys lost positions required",
    options={"held": (), "on": None, "slots": None},
)
declare(join._AnyOf, "AnyOf")
declare(join_order.InOrder, "InOrder", counts_as=lambda checked: checked.inputs[0])
declare(labelled._Labelled, "Labelled", "first labelled")
declare(memory._Items, "Items", "key sequence")
declare(
    packed.Unpacked,
    "Unpacked",
    "first packings store",
    options={"valid_range": None},
    derived="dtype stored_dtype",
)
declare(pasha._Entries, "Entries", "functor places shares")
declare(written.Numbered, "Numbered", "places")
declare(
    ZarrStore,
    "ZarrStore",
    "_files _first _forkable _last _store _zipped address chunk_rows coupled paths shapes",
    found={"_opened": lambda store: (None, None, {}), "coupled": "multi_row_chunks"},
    derived="_chunks _given _may_grow _meanings learnt",
)
