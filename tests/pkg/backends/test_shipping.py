"""Which jobs may go to other nodes, and what arrives there."""

import functools
import importlib
import types

import numpy as np
import pasha
import pytest
import xarray

import trainmap as tm

pytest.importorskip("cloudpickle")

from trainmap.backends.cluster.shipping import Shipment
from trainmap.engine.map import KernelJob
from trainmap.functors.columns.source import MOST_STEPS
from trainmap.workers.parcel import Parcel


def packed(kernel):
    return Shipment.of(KernelJob(ids=np.arange(1), sizes=[1], kernel=kernel, watch_writes=True))


def shipped(kernel):
    shipment = packed(kernel)
    copied = Parcel([buffer.copy() for buffer in Parcel.of(shipment).buffers])
    return copied.open().open()[0].kernel


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def nested(value):
    return functools.reduce(lambda inner, _: [{"key": inner}], range(5000), value)


def in_object_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


HIDING_PLACES = {
    "itself": lambda array: array,
    "view": lambda array: array[::2, 1],
    "masked": np.ma.MaskedArray,
    "labelled": xarray.DataArray,
    "deep": nested,
    "attribute": lambda array: types.SimpleNamespace(out=array),
    "slot": Slotted,
    "object array": in_object_array,
    "partial": lambda array: functools.partial(np.copyto, array),
    "method": lambda array: array.fill,
    "default": lambda array: lambda out=array: out,
    "class": lambda array: type("Holder", (), {"out": array})(),
    "compiled": lambda array: tm.jit(lambda: array[0, 0]),
    "step": lambda array: tm.trains([1]).apply(lambda *_: array.fill(1)),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_shared_array_is_found(place):
    held = HIDING_PLACES[place](tm.alloc((4, 2)))
    with pytest.raises(ValueError, match="shared array.*tm.Collect"):
        shipped(lambda: held)


def test_pashas_arrays_and_writable_mapped_files_count_as_shared(tmp_path):
    mapped = np.memmap(tmp_path / "out", np.uint8, "w+", shape=4)
    for array in (pasha.ProcessContext(1).alloc(shape=4), mapped):
        with pytest.raises(ValueError, match="through 'out'"):
            shipped(lambda out=array: out)


def test_a_global_of_an_imported_kernel_is_found(tmp_path, monkeypatch):
    text = "import trainmap as tm\nout = tm.alloc(3)\ndef fill(): out[0] = 1\ndef other(): return 7"
    (tmp_path / "own_kernels.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_kernels")
    for kernel in (module.fill, lambda: module.fill(), lambda: module.out.fill(1)):
        with pytest.raises(ValueError, match="out'"):
            shipped(kernel)
    assert shipped(lambda: module.other())() == 7


def test_an_earlier_result_travels_and_cannot_be_written_to():
    frames = np.ones((24, 256, 256), np.float32)
    source = tm.trains({"frames": frames, "cell": np.arange(24)})
    dark = tm.reduce({"dark": tm.MeanStd("frames", by="cell")}, source)["dark"]["mean"]
    arrived = shipped(lambda: dark)()
    assert arrived.equals(dark)
    with pytest.raises(ValueError, match="read-only"):
        arrived.values[0] = 0
    assert dark.values.flags.writeable


def test_a_mapped_file_travels_by_its_name(tmp_path):
    values = np.arange(100_000.0).reshape(1000, 100)
    np.save(tmp_path / "values.npy", values)
    part = np.load(tmp_path / "values.npy", mmap_mode="r")[900:10:-1, 3:].T
    assert (shipped(lambda: part)() == values[900:10:-1, 3:].T).all()
    shipment = packed(lambda: part)
    assert sum(map(len, shipment.parcel.buffers)) < values.nbytes / 10


def test_a_module_that_a_node_lacks_is_explained(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def kernel(): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        kernel = importlib.import_module("only_here").kernel
        shipment = packed(kernel)
    del importlib.sys.modules["only_here"]
    with pytest.raises(ModuleNotFoundError, match="cannot load the job"):
        shipment.open()


def test_the_deepest_source_travels():
    source = tm.trains(np.zeros((2, 3)))
    for _ in range(MOST_STEPS):
        source = source.apply(lambda index, train_id, data: data + 1)
    bundle = source._bind()
    assert len(shipped(lambda: bundle)().ids) == 2
