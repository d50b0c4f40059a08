"""A result saved as CSV is one table, or is refused."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm

LABELS = ["=1+1", "-5 mM", "007", 'é, "a"']
SOURCE = {
    "x": np.array([0.1, 0.2, np.nan, -4], np.float32),
    "image": np.ones((4, 2, 2)),
    "spectrum": np.arange(12).reshape(4, 3),
    "sample": np.array(LABELS),
}


def saved(path, **reducers):
    tm.reduce(reducers, SOURCE, backend="serial").save(path)
    return path.read_text(encoding="utf-8-sig").splitlines()


def test_labels_stay_text(tmp_path):
    assert saved(tmp_path / "a.csv", low=tm.Min("x", by="sample")) == [
        '"sample","min","count"',
        '"\'-5 mM",0.2,1',
        '"007","",0',
        '"\'=1+1",0.1,1',
        '"é, ""a""",-4.0,1',
    ]


def test_datasets_over_the_same_labels_share_a_table(tmp_path):
    saved(tmp_path / "a.tsv", s=tm.Sum("spectrum", by="sample"), m=tm.Max("spectrum", by="sample"))
    table = pd.read_csv(tmp_path / "a.tsv", sep="\t")
    assert list(table) == ["sample", "dim_0", "s_sum", "s_count", "m_max", "m_count"]
    assert table["s_sum"].tolist() == [3, 4, 5, 6, 7, 8, 0, 1, 2, 9, 10, 11]


def test_rows_come_back_as_a_source(tmp_path):
    saved(tmp_path / "a.csv", rows=tm.Collect("x"))
    values = [data["value"] for _, _, data in tm.table(tmp_path / "a.csv")]
    np.testing.assert_equal(values, [0.1, 0.2, np.nan, -4])


def test_a_histogram_has_its_edges_and_a_ratio_no_fit(tmp_path):
    lines = saved(tmp_path / "a.csv", h=tm.Histogram("spectrum", [0, 2, 12]))
    assert lines == ['"bin","count","bin_from","bin_to"', "1.0,2,0,2", "7.0,10,2,12"]
    header = saved(tmp_path / "b.csv", r=tm.Ratio("x", "x"))[0]
    assert header == '"ratio","error","count","trains","numerator","denominator"'


@pytest.mark.parametrize(
    ("name", "reducers", "message"),
    [
        ("a.csv", {"s": tm.Sum("image")}, "holds images"),
        ("a.csv", {"s": tm.Sum("spectrum"), "n": tm.Count("x", by="sample")}, "runs along"),
        ("a.xlsx", {"s": tm.Sum("x")}, "cannot be saved as .xlsx"),
    ],
)
def test_what_is_no_table_is_refused(tmp_path, name, reducers, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path / name, **reducers)
    assert not list(tmp_path.iterdir())
