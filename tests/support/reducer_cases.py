"""Random reductions, and what NumPy says about each of their groups."""

import dataclasses
import itertools
import warnings

import numpy as np

import trainmap as tm

EDGES = [-30, -4, 0, 1, 12, 40]
DELAYS = [0, 0.3, 0.6, 0.9]
WEIGHTED = {"Sum", "Count", "MeanStd", "Histogram", "Pixels", "Ratio", "PixelRatio", "Covariance"}


@dataclasses.dataclass
class Case:
    """Ragged trains with holes. `by` is None, "cell", "bins" or "both"."""

    seed: int
    dtype: str = "float32"
    shape: tuple = (2, 3)
    trains: int = 12
    holes: bool = True
    by: str | None = "cell"
    where: str | None = None
    weights: str | None = None

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.counts = rng.integers(0, 5, self.trains)
        self.counts[:3] += 2
        self.ids = 1000 + np.cumsum(rng.integers(1, 3, self.trains))
        self.train = np.arange(self.trains).repeat(self.counts)
        self.frame = np.concatenate([np.arange(count) for count in self.counts])
        rows = len(self.train)
        data = rng.normal(5, 12, (rows, *self.shape))
        data = np.where(rng.random(data.shape) < 0.3, data.round(), data)
        kind = np.dtype(self.dtype).kind
        data = {"u": np.abs(data), "b": data > 5}.get(kind, data).astype(self.dtype)
        self.exact = data.astype(float)
        if self.holes:
            mask = rng.random(data.shape) < 0.2
            if data[0].size > 1:
                mask.reshape(rows, -1)[:, 0] = True
            self.exact[mask] = np.nan
            data = self.exact.astype(self.dtype) if kind == "f" else np.ma.MaskedArray(data, mask)
        self.fields = {
            "data": data,
            "cell": rng.integers(0, 3, (rows, 1)) * 2,
            "hit": rng.random(rows) < 0.7,
            "good": rng.random(data.shape) < 0.8,
            "weight": rng.choice([0.0, 0.5, 1.0, 2.25, np.nan], rows),
            "twin": np.where(rng.random(data.shape) < 0.1, np.nan, rng.normal(9, 2, data.shape)),
            "score": rng.choice([1.0, 2.0, 3.0, np.nan], rows),
        }
        self.slow = {"delay": rng.random(self.trains), "energy": rng.uniform(1, 3, self.trains)}

    @property
    def source(self):
        framed = {"train_ids": self.ids, "rows_per_train": self.counts}
        fast = {name: tm.trains(values, **framed) for name, values in self.fields.items()}
        slow = {name: tm.trains(values, train_ids=self.ids) for name, values in self.slow.items()}
        return tm.trains(fast | slow, join="outer")

    def reducers(self):
        bins = tm.Bins("delay", DELAYS)
        by = {None: None, "cell": "cell", "bins": bins, "both": ["cell", bins]}[self.by]
        plain = {"by": by, "where": self.where}
        weighed = {**plain, "weights": self.weights}
        return {
            "Sum": tm.Sum(**weighed),
            "Count": tm.Count(**weighed),
            "MeanStd": tm.MeanStd(**weighed),
            "Min": tm.Min(**plain),
            "Max": tm.Max(**plain),
            "Median": tm.Median(**plain),
            "Quantile": tm.Quantile(q=[0, 0.3, 0.75, 1], **plain),
            "Histogram": tm.Histogram(bins=10, range=(-10, 20), **weighed),
            "Pixels": tm.Histogram(bins=EDGES, per_pixel=True, **weighed),
            "Ratio": tm.Ratio("data", "energy", **weighed),
            "PixelRatio": tm.Ratio("data", "twin", **weighed),
            "Covariance": tm.Covariance("data", "twin", **weighed),
            "TopK": tm.TopK(k=3, key="score", **plain),
            "Collect": tm.Collect(**plain),
        }

    def groups(self, name):
        """For each group, its labels and which rows it has."""
        use = self.fields["hit"] if self.where == "hit" else np.ones(len(self.train), bool)
        if self.weights and name in WEIGHTED:
            use = use & ~np.isnan(self.fields["weight"])
        axes = []
        if self.by in ("cell", "both"):
            cell = self.fields["cell"][:, 0]
            axes.append([("cell", label, cell == label) for label in np.unique(cell)])
        if self.by in ("bins", "both"):
            delay, pairs = self.slow["delay"][self.train], itertools.pairwise(DELAYS)
            axes.append([("delay", (a + b) / 2, (delay >= a) & (delay < b)) for a, b in pairs])
        for parts in itertools.product(*axes):
            rows = np.all([use, *(part[2] for part in parts)], axis=0)
            yield {part[0]: part[1] for part in parts}, rows

    @property
    def values(self):
        return np.where(self.fields["good"] | (self.where != "good"), self.exact, np.nan)

    def expected(self, name, rows):
        x = self.values[rows]
        wide = (-1, *(1,) * len(self.shape))
        weighed = self.weights and name in WEIGHTED
        w = self.fields["weight"][rows] if weighed else np.ones(len(x))
        w = w.reshape(wide) * ~np.isnan(x)
        padded = np.concatenate([x, np.full((1, *self.shape), np.nan)])
        count = (~np.isnan(x)).sum(0)
        match name:
            case "Sum":
                return {"sum": np.nansum(w * x, 0), "count": count}
            case "Count":
                return {"count": w.sum(0)}
            case "MeanStd":
                mean = np.nansum(w * x, 0) / w.sum(0)
                std = np.sqrt(np.nansum(w * (x - mean) ** 2, 0) / w.sum(0))
                return {"mean": mean, "std": std, "count": count}
            case "Min" | "Max":
                return {name.lower(): getattr(np, f"nan{name.lower()}")(padded, 0), "count": count}
            case "Median":
                return {"median": np.nanmedian(padded, 0).astype(self.float_type)}
            case "Quantile":
                found = np.nanquantile(padded, [0, 0.3, 0.75, 1], 0)
                return {"quantile": found.astype(self.float_type)}
            case "Histogram":
                return {"count": np.histogram(x, 10, (-10, 20), weights=w)[0]}
            case "Pixels":
                found = np.empty((len(EDGES) - 1, *self.shape))
                for at in np.ndindex(self.shape):
                    found[:, *at] = np.histogram(x[:, *at], EDGES, weights=w[:, *at])[0]
                return {"count": found}
            case "Ratio":
                energy = self.slow["energy"][self.train][rows].reshape(wide)
                return ratio(x, energy, w, self.train[rows])
            case "PixelRatio":
                return ratio(x, self.fields["twin"][rows], w, self.train[rows])
            case "Covariance":
                return covariance(x, self.fields["twin"][rows], w)
            case "TopK":
                score = self.fields["score"][rows]
                best = np.argsort(-score, kind="stable")[: min(3, (~np.isnan(score)).sum())]
                ids, frame = self.ids[self.train][rows], self.frame[rows]
                return {
                    "value": x[best],
                    "key": score[best],
                    "trainId": ids[best],
                    "frame": frame[best],
                }

    @property
    def float_type(self):
        return np.float32 if self.dtype == "float32" else np.float64

    def check(self, result):
        with warnings.catch_warnings(action="ignore"):
            for name, dataset in result.items():
                if name == "Collect":
                    rows = np.any([rows for _, rows in self.groups(name)], axis=0)
                    np.testing.assert_array_equal(dataset["value"], self.values[rows])
                    np.testing.assert_array_equal(dataset["trainId"], self.ids[self.train][rows])
                    continue
                for labels, rows in self.groups(name):
                    self.check_group(name, dataset.sel(labels), self.expected(name, rows))

    def check_group(self, name, dataset, expected):
        for output, values in expected.items():
            found = dataset[output].values
            if name == "TopK":
                assert np.isnan(found[len(values) :].astype(float)).all()
                found = found[: len(values)]
            assert found.shape == np.shape(values)
            if name in WEIGHTED:
                np.testing.assert_allclose(found, values, 1e-10, 1e-10, err_msg=f"{name} {output}")
            else:
                np.testing.assert_array_equal(found, values, f"{name} {output}")


def ratio(x, y, w, train):
    def by_train(values):
        sums = np.zeros((train.max(initial=0) + 1, *values.shape[1:]))
        np.add.at(sums, train, values)
        return sums

    used = (w > 0) & ~np.isnan(y)
    x, y = by_train(np.where(used, w * x, 0)), by_train(np.where(used, w * y, 0))
    n = (by_train(used) > 0).sum(0)
    r = x.sum(0) / y.sum(0)
    error = np.sqrt(((x - r * y) ** 2).sum(0) * n / np.where(n > 1, n - 1, np.nan)) / abs(y.sum(0))
    sums = {"numerator": x.sum(0), "denominator": y.sum(0)}
    return {"ratio": r, "error": error, "count": used.sum(0), "trains": n, **sums}


def covariance(x, y, w):
    shape = x.shape[1:] + y.shape[1:]
    found = {"covariance": np.full(shape, np.nan), "count": np.zeros(shape)}
    for p, q in itertools.product(np.ndindex(x.shape[1:]), np.ndindex(y.shape[1:])):
        used = (w[:, *p] > 0) & ~np.isnan(y[:, *q])
        if used.any():
            a, b, weights = x[used, *p], y[used, *q], w[used, *p]
            found["covariance"][p + q] = np.cov(a, b, ddof=0, aweights=weights)[0, 1]
            found["count"][p + q] = weights.sum()
    return found


def assert_same_bits(one, other):
    assert list(one) == list(other)
    for name in one:
        assert list(one[name].variables) == list(other[name].variables)
        for key, variable in one[name].variables.items():
            a, b = variable.values, other[name][key].values
            assert (a.dtype, a.shape) == (b.dtype, b.shape), (name, key)
            if a.dtype.kind == "f":  # The sign of a NaN means nothing.
                a, b = (np.where(np.isnan(each), np.nan, each) for each in (a, b))
            assert a.tobytes() == b.tobytes(), (name, key)
