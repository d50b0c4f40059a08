"""Streams: their epochs, their own steps, and what they refuse."""

import collections
import itertools

import numpy as np
import pytest

import trainmap as tm


def values(source, most=None):
    return [data for _, _, data in itertools.islice(source, most)]


def draw(index, train_id, data):
    return tm.rng().random()


def odd(index, train_id, data):
    return data % 2


@pytest.mark.parametrize(
    "use",
    [
        tm.trains,
        len,
        lambda stream: stream[0],
        lambda stream: stream.shuffle(1),
        lambda stream: tm.trains({"a": stream}),
        lambda stream: tm.map(print, stream),
        lambda stream: tm.reduce({"x": tm.Sum()}, stream),
    ],
)
def test_random_access_is_refused_with_the_remedy(use):
    stream = tm.trains(range(9)).filter(odd).batch(2)
    with pytest.raises(TypeError, match=r"is a stream.*batch\(\) follows.*put it before"):
        use(stream)


def test_steps_of_functors_alone_are_refused():
    stream = tm.trains(range(9)).repeat()
    for name in ("windows", "roi", "torch", "train_ids"):
        with pytest.raises(AttributeError, match=r"repeat\(times\) gives a functor"):
            getattr(stream, name)
    with pytest.raises(AttributeError, match="no attribute 'bach'"):
        stream.bach(2)


@pytest.mark.parametrize(
    "use", [lambda s: s.repeat(2), lambda s: tm.concat([s, [1]]), lambda s: tm.mix([[1], s])]
)
def test_nothing_follows_an_endless_stream(use):
    with pytest.raises(ValueError, match="never ends"):
        use(tm.trains([1]).repeat().batch(2))


def test_cycling_nothing_is_an_error_and_no_hang():
    nothing = tm.trains([2, 4]).filter(odd)
    for stream in (nothing.repeat(), nothing.cycle(1), tm.choose([nothing])):
        with pytest.raises(ValueError, match="without data"):
            values(stream, 1)


def test_each_epoch_and_each_round_is_shuffled_anew():
    stream = tm.trains(range(30)).stream(shuffle=5).repeat(2)
    first, second = values(stream), values(stream)
    rounds = [first[:30], first[30:], second[:30], second[30:]]
    assert all(sorted(each) == list(range(30)) for each in rounds)
    assert len(set(map(tuple, rounds))) == 4
    stream.epoch = 1
    assert values(stream) == second


def test_random_numbers_never_come_twice_and_are_reproducible():
    def stream():
        noise = tm.trains(range(5)).apply(draw)
        return tm.concat([noise.stream(), noise, noise.stream().repeat_each(2).apply(draw)]).repeat(
            2
        )

    epochs = stream()
    first, second = values(epochs), values(epochs)
    assert len(set(first + second)) == 80
    assert values(stream()) == first


def test_cycle_restarts_or_goes_on():
    source = tm.trains(range(8)).filter(odd)
    again, onward = source.cycle(3), source.cycle(3, resume=True)
    assert [values(again), values(again)] == [[1, 3, 5], [1, 3, 5]]
    onward.peek()
    assert [values(onward), values(onward, 1), values(onward)] == [[1, 3, 5], [7], [1, 3, 5]]


@pytest.mark.parametrize("reuse", [1, 3])
def test_buffered_shuffle(reuse):
    source = tm.trains(np.arange(100)[:, None])
    given = []
    for _, _, data in source.shuffle(1, buffer=10, reuse=reuse):
        given.append(int(data[0]))
        data[0] = -1
    assert collections.Counter(given) == dict.fromkeys(range(100), reuse)
    assert given != sorted(given)
    assert all(value < 10 + place // reuse for place, value in enumerate(given))
    assert np.ravel(values(source.shuffle(1, buffer=10, reuse=reuse))).tolist() == given


def test_a_cache_is_replayed_in_shuffled_order():
    calls = tm.alloc(20, int)

    def costly(index, train_id, data):
        calls[index] += 1
        return data * 2

    epochs = tm.trains(np.arange(20)).apply(costly).cache().stream(shuffle=0)
    first = values(epochs)
    before = calls.copy()
    second = values(epochs)
    assert sorted(first) == sorted(second) == list(range(0, 40, 2))
    assert first != second
    assert (calls == before).all()


def test_zip_of_streams():
    some = tm.trains(range(6)).filter(odd)
    endless = tm.trains({"x": [1, 2], "y": [3, 4]}).repeat()
    assert values(tm.zip({"a": some, "b": endless}))[2] == {"a": 5, "b.x": 1, "b.y": 3}
    unequal = {"a": some.stream(), "b": [1]}
    with pytest.raises(ValueError, match="'b' ends after 1 items, but 'a' goes on"):
        list(tm.zip(unequal))
    assert values(tm.zip(unequal, strict=False)) == [{"a": 1, "b": 1}]


def test_an_error_names_its_train():
    stream = tm.trains([1, 0], train_ids=[70, 71]).stream().apply_field(lambda x: 1 // x)
    with pytest.raises(ZeroDivisionError) as caught:
        list(stream)
    assert "index 1, train 71" in caught.value.__notes__[0]


def test_peek():
    source = tm.trains(
        {
            "image": np.ma.masked_equal(np.array([[3, 9, 5]], np.uint16), 9),
            "energy": np.array([[np.nan]]),
            "name": ["water"],
        }
    )
    assert source.batch(1, stack=False).peek().splitlines() == [
        "index 0, train 0: dict of 3",
        "  image: list of 1",
        "    0: uint16 (3,), 3 to 5, 1 absent",
        "  energy: list of 1",
        "    0: float64 (1,), 1 absent",
        "  name: list of 1",
        "    0: str 'water'",
    ]
    assert source.repeat().peek(2).count("index") == 2
    assert source[:0].peek() == "no items"


def test_speed_counts_what_follows_the_warm_up():
    source = tm.trains([np.zeros(size, np.uint8) for size in (1000, 10, 20)])
    speed = source.speed(5, warmup=1)
    assert (speed.items, speed.nbytes) == (5, 1060)
    assert speed.gb_per_s * 1e9 / speed.items_per_s == pytest.approx(212)


@pytest.mark.parametrize("name", ["det", "det.mask", "delay", "delay.position", "i0.data"])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_stream_finds_the_fields_of_a_join_as_the_join_does(name, renamed):
    joined = tm.trains(
        {"det": {"data": [1, 2], "mask": [0, 1]}, "delay": {"position": [5, 6]}, "i0": [7, 8]}
    )

    def steps(source):
        source = source.rename(det="image") if renamed else source
        return [
            list(source.select(name)),
            list(source.rename({name: "new"})),
            list(source.apply_field(lambda x: -x, field=name)),
            list(source.filter(lambda index, train_id, x: x % 2, field=name)),
        ]

    assert steps(joined.stream()) == steps(joined)


def test_a_zip_of_streams_is_named_as_a_join():
    zipped = tm.zip({"det": tm.trains({"data": [1], "mask": [0]}).stream(), "delay": [5]})
    assert list(zipped.select("det", "delay.data")) == [(0, 0, {"det.data": 1, "delay": 5})]
