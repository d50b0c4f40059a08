"""What a user's code writes arrives, or the call fails with the variable's name."""
# ruff: noqa: E501

import copy
import logging
import textwrap

import h5py
import numpy as np
import pytest

import trainmap as tm

FRAMES = np.arange(48.0).reshape(12, 4)
IMPORTS = """
import collections, csv, functools, io, multiprocessing, types
import numpy as np, pandas as pd, xarray as xr, trainmap as tm
out = tm.alloc(12)
"""


def program(setup, body, head="def kernel(index, train_id, frame):", **given):
    """The globals of a program without a source file, as if it had been typed in."""
    space = {"__name__": "__main__", **given}
    exec(f"{IMPORTS}{setup}\n{head}\n{textwrap.indent(body, '    ')}", space)
    return space


LOST = [
    ("x = np.zeros(12)", "x[index] = frame.max()"),
    ("x = np.zeros(12)", "x[index] = frame.max()\nout[index] = x[index] * 2"),
    ("x = np.zeros(4)", "global x\nx += frame"),
    ("x = np.zeros(4)", "np.maximum(x, frame, out=x)\nout[index] = x.sum()"),
    ("x = np.zeros(4)", "if index == 11:\n    x[:] = frame"),
    ("x = np.zeros(4)", "out[index] = (frame - x).sum()\nx[:] = frame"),
    ("x = np.zeros(2)", "x[0] = 1\nx[1] += 1\nout[index] = x.sum()"),
    ("x = np.zeros(1 << 25)", "if index == 11:\n    x[12345679] = 1"),
    ("x = np.ones((1 << 19, 4))[:, 1]", "x.flat[-1] = index"),
    ("x = np.ma.zeros(12)", "x[index] = np.ma.masked"),
    ("x = np.zeros(4)", "if index == 0:\n    x[:] = 0\nnp.add(x, frame, out=x)"),
    ("x = []", "x.append(frame.max())"),
    ("x = [].append", "x(1)"),
    ("x = [0] * 12", "x[index] = frame.max()"),
    ("x = {}", "x[train_id] = frame.max()"),
    ("x = {}", "x[0] = x.get(0, 0) + 1"),
    ("x = {}", "x.setdefault(index % 2, []).append(1)"),
    ("x = {}", "k = int(frame.sum()) % 3\nif k not in x or frame[0] > x[k]:\n    x[k] = frame[0]"),
    ("x = collections.defaultdict(list)", "x[index % 2].append(1)"),
    ("x = collections.Counter()", "x['hits'] += 1"),
    ("x = {'a': [[{'b': np.zeros(12)}]]}", "x['a'][0][0]['b'][index] = 1"),
    ("x = set()", "x.add(index)"),
    ("x = bytearray(12)", "x[index] = 1"),
    ("x = 0", "global x\nx += 1"),
    ("x = False", "global x\nif frame[0] > 40:\n    x = True"),
    ("x = None", "global x\nif x is None:\n    x = np.zeros(4)\nx += frame"),
    ("x = types.SimpleNamespace(n=0)", "x.n += 1"),
    ("class X:\n    __slots__ = ['last']\nx = X()", "x.last = frame"),
    ("class x:\n    n = 0", "x.n += 1"),
    ("def make():\n    x = 0\n    def up():\n        nonlocal x\n        x += 1\n    return up\nup = make()", "up()"),
    ("x = pd.DataFrame({'a': np.zeros(12)})", "x.loc[index, 'a'] = 1"),
    ("x = pd.DataFrame({'a': ['a'] * 12})", "x.loc[index, 'a'] = 'b'"),
    ("x = pd.Series(pd.Categorical(['a', 'b'] * 6))", "x[index] = 'b'"),
    ("x = pd.Series(dtype=float)", "x[index] = 1"),
    ("x = xr.DataArray(np.zeros(12))", "x[index] = 1"),
    ("x = io.StringIO()", "print(index, file=x)"),
]  # fmt: skip


@pytest.mark.parametrize(("setup", "body"), LOST)
def test_a_lost_write_is_refused_by_name(setup, body):
    with pytest.raises(tm.KernelError, match=r"changed .x\b.*(tm.alloc|tm.Collect)"):
        tm.map(program(setup, body)["kernel"], FRAMES, workers=2)


KEPT = [
    ("x = np.ones((1 << 20, 4))", "out[index] = (frame * x[index]).sum()"),
    ("x = pd.DataFrame({'a': [1.0], 'b': ['c']})", "out[index] = frame.sum() * x.loc[0, 'a']"),
    ("x = np.zeros(4)", "x[:] = frame\nout[index] = x.sum()"),
    ("x = np.zeros(1 << 20)", "part = x[: len(frame)]\npart[:] = 0\npart += frame\nout[index] = part.sum()"),
    ("x = np.zeros(4)", "out[index] = np.multiply(frame, 1, out=x).sum()"),
    ("x = np.zeros(4)", "np.copyto(x, frame)\nnp.abs(x, x)\nout[index] = np.sum(x)"),
    ("x = np.zeros((2, 4))", "own = x[tm.worker_id()]\nown.fill(0)\nown += frame\nout[index] = sum(own)"),
    ("x = np.zeros(4)\ndef copy(a, b):\n    for i in range(a.size):\n        b[i] = a[i]", "copy(frame, x)\nout[index] = x.sum()"),
    ("x = [np.ones(4), np.ones(4)]", "for each in x:\n    each[:] = frame\nout[index] = (x[0] + x[1]).sum() / 2"),
    ("x = None", "global x\nif not x:\n    x = [np.ones(4) for _ in range(2)]\nout[index] = frame @ x[0]"),
    ("x = []", "x.clear()\nx.extend(frame)\nout[index] = sum(x)"),
    ("x = {}", "k = int(frame[0]) % 3\nif k not in x:\n    x[k] = k**0\nout[index] = frame.sum() * x[k]"),
    ("x = {}", "k = int(frame[0])\nv = x.get(k)\nif v is None:\n    v = x[k] = k**0\nout[index] = frame.sum() * v"),
    ("x = {}", "try:\n    v = x[frame.shape]\nexcept KeyError:\n    v = x[frame.shape] = np.ones(frame.shape)\nout[index] = frame @ v"),
    ("x = None", "global x\nif x is None:\n    x = np.ones(4)\nout[index] = frame @ x"),
    ("x = None", "global x\nif x is None:\n    x = np.empty_like(frame)\nx[:] = frame\nout[index] = x.sum()"),
    ("x = types.SimpleNamespace()", "if not hasattr(x, 'w'):\n    x.w = np.ones(4)\nout[index] = frame @ x.w"),
    ("@functools.cache\ndef x(n):\n    return np.ones(n)", "out[index] = frame @ x(4)"),
    ("class X:\n    @functools.cached_property\n    def w(self):\n        return np.ones(4)\nx = X()", "out[index] = frame @ x.w"),
    ("out = np.frombuffer(multiprocessing.RawArray('d', 12))", "out[index] = frame.sum()"),
    ("", "for value in frame:\n    out[index] += value"),
    ("", "a, b = index, index + 1\nout[a:b] = frame.sum() * 2\nout[a:b] /= 2"),
    ("x = tm.alloc(4, fill=0.5)", "w = x[0]\nw *= 2\nout[index] = frame.sum() * w"),
]  # fmt: skip


@pytest.mark.parametrize(("setup", "body"), KEPT)
def test_constants_buffers_memos_and_own_places_keep_working(setup, body):
    space = program(setup, body)
    tm.map(space["kernel"], FRAMES, workers=2)
    assert space["out"].tolist() == FRAMES.sum(axis=1).tolist()


RACES = [
    "global x\nx += frame",
    "x[0] += 1",
    "x[index % 2] += frame[0]",
    "x[:] = x + frame",
    "view = x.reshape(2, 2)[0]\nview += frame[:2]",
    "np.add(x, frame, out=x)",
    "np.add.at(x, [0, 1], 1)",
    "add(frame, x)",
    "sums = both[index % 2]\nsums += frame",
    "for each in both:\n    each += frame",
    "[add(each, x) for each in frame]",
    "x.__iadd__(frame)",
    "x[index // 3] += 1",
    "x[index // 6 * 2 : index // 6 * 2 + 2] += 1",
    "x[index : index + 2] += 1",
    "x[index : index + len(frame)] += 1",
    "if index < 3:\n    x[index] += 1\n    x[index + 1] += 1",
    "for j in range(2):\n    x[(index + j) % 4] += 1",
]
SUMS_APART = [
    "x[index * n : (index + 1) * n] += frame",
    "x[4 * index : 4 * index + 4] += frame",
    "size = len(frame)\nx[index * size : (index + 1) * size] += frame",
    "size = frame.shape[0]\nplaces = slice(index * size, index * size + size)\nx[places] += frame",
    "x[starts[index] : starts[index + 1]] += frame",
    "x[first[train_id] : first[train_id] + n] += frame",
    "x[parts[index]] += frame",
    "x[np.arange(index * n, (index + 1) * n)] += frame",
    "for j in range(n):\n    x[index * n + j] += frame[j]",
    "for j, value in enumerate(frame):\n    x[index * len(frame) + j] += value",
    "x[4 * index] += frame[0]\nx[4 * index + 1 : 4 * index + 4] += frame[1:]",
]


@pytest.mark.parametrize("body", SUMS_APART)
def test_sums_at_places_of_each_trains_own_arrive(body):
    setup = "x, n = tm.alloc(48), 4\nstarts = np.arange(13) * 4\nfirst = dict(enumerate(starts))"
    space = program(setup + "\nparts = [slice(at, at + 4) for at in starts]", body)
    tm.map(space["kernel"], FRAMES, workers=2)
    assert space["x"].tolist() == FRAMES.ravel().tolist()


def test_a_sum_at_the_places_of_a_trains_own_frames_arrives():
    body = "out[starts[index] : starts[index] + len(frame)] += frame[:, 0]"
    source = tm.trains(FRAMES, rows_per_train=[5, 0, 3, 4])
    space = program("starts = np.array([0, 5, 5, 8])", body)
    tm.map(space["kernel"], source, workers=2)
    assert space["out"].tolist() == FRAMES[:, 0].tolist()
    with pytest.raises(tm.KernelError, match="Several workers"):
        tm.map(program("starts = np.array([0, 5, 4, 8])", body)["kernel"], source, workers=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows / len(rows),
        lambda rows: rows * (-1) ** np.arange(len(rows))[:, None],
        lambda rows: {"data": rows, "pumped": np.arange(len(rows)) % 2 == 0},
    ],
)
def test_a_function_that_goes_by_the_place_in_its_block_is_refused(function):
    with pytest.raises(tm.DataError, match="or its place"):
        tm.reduce({"x": tm.Sum()}, tm.trains(FRAMES).apply_frames(function), backend="serial")


@pytest.mark.parametrize("backend", ["processes", "threads"])
@pytest.mark.parametrize("body", RACES)
def test_a_sum_that_races_is_refused_and_one_worker_may_do_it(body, backend):
    space = program("x = tm.alloc(4)\nboth = [x, x]\ndef add(a, b):\n    b += a", body)
    with pytest.raises(tm.KernelError, match="'(x|both)' in line.*per_worker"):
        tm.map(space["kernel"], FRAMES, workers=2, backend=backend)
    assert not space["x"].any()
    tm.map(space["kernel"], FRAMES, workers=1, backend=backend)
    assert space["x"].any()


@pytest.mark.parametrize(
    "body", ["w = tm.worker_id()\nx[w] += frame", "with lock:\n    x[0] += frame"]
)
def test_a_sum_for_each_worker_or_under_a_lock_is_right(body):
    space = program("x = tm.alloc(4, per_worker=2)\nlock = multiprocessing.Lock()", body)
    tm.map(space["kernel"], FRAMES, workers=2)
    assert space["x"].sum(axis=0).tolist() == FRAMES.sum(axis=0).tolist()


def test_threads_write_to_the_caller_but_must_not_share_a_buffer():
    space = program("x = []", "x.append(index)")
    tm.map(space["kernel"], FRAMES, workers=2, backend="threads")
    assert sorted(space["x"]) == list(range(12))
    space = program("x = np.zeros(4)", "x[:] = frame\nout[index] = x.sum()")
    with pytest.raises(tm.KernelError, match="'x'.*tm.scratch"):
        tm.map(space["kernel"], FRAMES, workers=2, backend="threads")


def test_steps_filters_and_reducers_are_watched_in_every_call():
    seen = []

    def note(*train):
        seen.append(1)
        return train[-1]

    class Noting(tm.Sum):
        def update(self, state, batch):
            self.rows = getattr(self, "rows", 0) + len(batch.values)

    source, total = tm.trains(FRAMES), {"total": tm.Sum()}
    for call in (
        lambda: tm.reduce(total, source.apply(note)),
        lambda: tm.reduce(total, source.apply_frames(note).cache()),
        lambda: tm.reduce(total, source.filter(lambda *train: note(*train) is not None)),
        lambda: list(tm.watch(total, source.apply_field(note))),
        lambda: list(source.apply(note).prefetch(2)),
        lambda: tm.map(lambda *train: None, source.apply(note), on_error="skip"),
    ):
        with pytest.raises(tm.KernelError, match="'seen'"):
            call()
    with pytest.raises(tm.KernelError, match="'self.rows'"):
        tm.reduce({"n": Noting()}, source)


def test_a_count_in_a_regions_copy_of_a_step_is_refused():
    class Counting(tm.Step):
        rows = 0

        def for_region(self, region, stored):
            return copy.copy(self)

        def __call__(self, data):
            self.rows += len(data)
            return data

    with pytest.raises(tm.KernelError, match="'self.rows'.*tally"):
        tm.reduce({"total": tm.Sum()}, tm.trains(FRAMES).apply_frames(Counting()))


def test_a_step_must_not_add_to_an_array_since_it_may_run_twice():
    space = program("", "out[index] += frame.sum()\nreturn frame")
    with pytest.raises(tm.KernelError, match="'out'.*more than once"):
        tm.reduce({"total": tm.Sum()}, tm.trains(FRAMES).apply(space["kernel"]), workers=1)


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_changing_a_copy_of_constants_is_no_write(backend):
    setup = "table, start, options = np.zeros((3, 4)), 0, {'gain': 1.0}"
    body = "rows = table[frame.astype(int) % 3]\nrows += frame\nn = start\nn += 1\n"
    body += "gain = options['gain']\ngain *= n\nreturn rows[0] * gain"
    source = tm.trains(FRAMES).apply(program(setup, body)["kernel"])
    result = tm.reduce({"all": tm.Collect()}, source, workers=2, backend=backend)
    assert (result["all"]["value"].values == FRAMES).all()


def test_the_caller_may_change_what_workers_only_read():
    weights, log = np.ones(4), [0]
    source = tm.trains(FRAMES).apply(lambda index, train_id, frame: frame @ weights + log[0])
    for _ in source.prefetch(2):
        log.append(1)
    assert len(log) == 13


def test_lines_for_a_text_file_and_the_log_arrive_once(tmp_path, caplog):
    with open(tmp_path / "lines", "w") as file:
        file.write("head\n")
        body = "print(index, file=file)\nrows.writerow([index])\nlog.warning('one')"
        space = program("rows = csv.writer(file)", body, file=file, log=logging.getLogger("own"))
        tm.map(space["kernel"], FRAMES, workers=2)
    lines = (tmp_path / "lines").read_text().split()
    assert sorted(lines) == sorted(["head", *map(str, range(12)), *map(str, range(12))])
    assert len(caplog.records) == 12


def test_a_file_that_a_worker_opens_is_flushed(tmp_path):
    body = "global x\nif x is None:\n    x = open(folder / str(tm.worker_id()), 'w')\nx.write('.')"
    tm.map(program("x = None", body, folder=tmp_path)["kernel"], FRAMES, workers=2)
    assert "".join(path.read_text() for path in tmp_path.iterdir()) == "." * 12


def test_binary_and_hdf5_files_are_refused(tmp_path):
    with open(tmp_path / "bytes", "wb") as x, pytest.raises(tm.KernelError, match="'x'.*tm.Write"):
        tm.map(program("", "x.write(b'1')", x=x)["kernel"], FRAMES)
    with h5py.File(tmp_path / "out.h5", "w") as file:
        x = file.create_dataset("x", data=np.ones(12))
        with pytest.raises(tm.KernelError, match="'x'.*tm.Write"):
            tm.map(program("", "x[index] = 2", x=x)["kernel"], FRAMES)
        space = program("", "row = x[index : index + 1]\nrow[0] *= 2\nout[index] = row[0]", x=x)
        tm.map(space["kernel"], FRAMES)
        assert space["out"].all()
    body = (
        "if not x:\n    x['f'] = File(path)\nrow = x['f']['x'][:2]\nrow *= 3\nout[index] = row[0]"
    )
    space = program("x = {}", body, File=h5py.File, path=tmp_path / "out.h5")
    tm.map(space["kernel"], FRAMES)
    assert (space["out"] == 3).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows - rows.mean(axis=0),
        lambda rows: rows / max(rows.max(), 1),
        lambda rows: rows.cumsum(axis=0),
        lambda rows: rows[::-1],
        lambda rows: rows[:, 0] > rows[:, 0].mean(),
    ],
)
def test_a_function_that_mixes_rows_is_refused(function):
    rows = np.concatenate([np.zeros((40, 4)), FRAMES])  # The first ones show nothing.
    source = tm.trains(rows, rows_per_train=4).apply_frames(function)
    with pytest.raises(tm.DataError, match=r"other rows.*apply\(\)"):
        tm.reduce({"n": tm.Sum()}, source, workers=1, on_error="skip")
    with pytest.raises(tm.DataError, match="other rows"):
        list(tm.trains(FRAMES).apply_frames(function))  # Each block is one row.


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows @ np.linspace(-1, 1, 300 * 7, dtype="f4").reshape(300, 7),
        lambda rows: np.where(rows > 0.5, np.nan, rows),
        lambda rows: np.ma.masked_greater((rows > 0.5) * 5, 4),
        lambda rows: np.random.random(len(rows)) < 0.5,
        lambda rows: rows + np.random.default_rng().random(rows.shape, "f4"),
        lambda rows: np.subtract(rows, rows.mean(axis=1, keepdims=True), out=rows),
    ],
)
def test_a_function_of_each_row_is_not(function):
    rows = np.random.default_rng(0).random((100, 300), "f4")
    rows[::3, 0] = np.nan
    assert len(list(tm.trains(rows).apply_frames(function))) == 100
