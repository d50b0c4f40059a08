import os
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmap as tm
from trainmap.functors.sources.tables import text as table_text

CLEAN = """train,delay_ps,counts,sample,split
2000000001,-0.5,1200,Müller 5 µm,train
2000000002,1.25,15300,"water, cold",test
2000000004,1234.5,7,water,train
"""
IDS = [2000000001, 2000000002, 2000000004]
COLUMNS = {
    "delay_ps": [-0.5, 1.25, 1234.5],
    "counts": [1200, 15300, 7],
    "sample": ["Müller 5 µm", "water, cold", "water"],
    "split": ["train", "test", "train"],
}
GERMAN = """train;delay_ps;counts;sample;split
2000000001;-0,5;1200;Müller 5 µm;train
2000000002;1,25;15300;water, cold;test
2000000004;1234,5;7;water;train
"""
TABS = GERMAN.replace(";", "\t").replace("0,5", "0.5").replace("1,2", "1.2").replace("4,5", "4.5")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
SAVED = {
    "clean": CLEAN.encode(),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1234,5", "1.234,5").replace("15300", "15.300").encode(),
    "grouped ids": re.sub(r"200000000(\d)", r'"2,000,000,00\1"', CLEAN).encode(),
    "ids with a point": re.sub(r"(200000000\d)", r"\1.0", CLEAN).encode(),
    "tabs": TABS.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": TABS.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "title": ('Run 42, train log; "draft\ntrain\n\n' + CLEAN).encode(),
    "padded title": ("Logbook;;;;\n;;;;\n" + GERMAN).encode(),
    "excel hint": ("sep=;\n" + GERMAN).encode(),
    "blank rows": (CLEAN.replace("\n", "\n\n,,,,\n") + "  \n").encode(),
    "names": (" TRAIN , Delay ps,Counts ,SAMPLE,Split\n" + "".join(ROWS)).encode(),
    "unsorted": (HEADER + "".join(ROWS[::-1])).encode(),
    "trailing separators": CLEAN.replace("\n", ",,\n").encode(),
    "two files in one": (
        HEADER + ROWS[0] + "# second shift\n" + HEADER + "".join(ROWS[1:])
    ).encode(),
    "ids called Train ID": CLEAN.replace("train,", "Train ID,", 1).encode(),
    "decomposed accents": CLEAN.replace("ü", "u\u0308").encode(),
    "units": (HEADER + ",ps,[photons],,\n" + "".join(ROWS)).encode(),
    "comments with commas": CLEAN.replace("\n", "\n# lost, a, b, c, d, e\n#back, 3\n").encode(),
    "aligned": "\n".join(
        "".join(f"{cell:>14}" for cell in line.split("\t")) for line in TABS.splitlines()
    ).encode(),
    "typeset": CLEAN.replace("-0.5", "−０．５").replace("5 µm", "5\u00a0µm").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tm.table(path, **options)

    return read


def columns(source):
    return {name: [data[name] for _, _, data in source] for name in source.fields}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form):
    source = read(SAVED[form])
    assert source.train_ids.tolist() == IDS
    assert columns(source) == COLUMNS
    assert [field.dtype.kind for field in source.fields.values()] == list("fiOO")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["9007199254740993", "9007199254740992"], [2**53, 2**53 + 1]),
        (["18446744073709551615", "3"], [3, 2**64 - 1]),
        (["010", "007", "120"], ["007", "010", "120"]),
        (['="007"', '="010"'], ["007", "010"]),
        (["b", "NA", "12e4"], ["12e4", "NA", "b"]),
    ],
)
def test_ids_stay_exact(read, ids, expected):
    assert read("train,x\n" + "".join(f"{i},1\n" for i in ids)).train_ids.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\ntrain,x\n5,1\n6,1\n5,2\n", "row 6: duplicate ID 5, which row 4"),
        ("train,x\n2000000001,1\n2.00E+09,2\n", r"row 3.*2\.00E\+09.*rounded"),
        ("train;x\n2,00E+09;2\n", "row 2.*rounded"),
        ("train,x\n1,1\n,2\n", "row 3.*no ID"),
        ("train,x\n1,1\n2,2\nTotal,3\n", "row 4.*'Total'"),
        ("train,x\n1.5,1\n", "row 2.*not an exact integer"),
        ("train,x\n99999999999999999999,1\n", "row 2.*64 bits"),
        ("train;x\n1;7\n2;1.234\n", "row 3.*decimal="),
        ("train\tx\n1\t1,234\n", "row 2.*decimal="),
        ('train,x\n1,"1,3"\n', "row 2.*number or a list"),
        ("train;x\n1;1,5\n2;2.5\n3;3,5\n", "row 3.*not a number like"),
        ("train,x\n1,1.5\n2,#DIV/0!\n", "row 3.*not a number like"),
        ("train,x\n007,1\n008,2\nSum,3\n", "row 4.*'Sum'"),
        ("train,x\n1,2\n2,1,5\n", "row 3.*more cells"),
        ('train,x\n1,a\n2,"b\n3,c\n', "row 3.*never closed"),
        ("train,x,x\n1,2,3\n", "two columns called 'x'"),
        ("trian,x\n1,2\n", "no column 'train'.*Did you mean 'trian'"),
        ("1001,0.5\n1002,1.5\n", "no column 'train'"),
        ("7\n8\n7\n", "row 3: duplicate ID 7, which row 1"),
        ("train   a   b\n1   2   3\n2       4\n", "row 3.*3 cells"),
        ("train,x\n1,950\n2,1.200\n", "row 3.*decimal="),
        ("train;x\n1;950\n2;1,200\n", "row 3.*decimal="),
        ("train,x\n,water\n2,ice\n", "row 2.*no ID"),
        ("train,x\n1,2\n#REF!,3\n", "row 3.*#REF!"),
        ("clip,split\n1,train\n2,test\n", "no column 'train'"),
        ("", "is empty"),
        (b"PK\x03\x04\x14\0\0\0\x08\0rest", "workbook"),
        (b"train,x\n1,\x81\xd8\n\xd8\xd8\xd8", "Save it as UTF-8"),
        ('train,x\n1,a\n2,"\n3,"\n4,b\n', "row 3.*takes in the next rows"),
        ('train,x,y\n1,"weak,1\n2,ok\n3,"strong,1\n', "row 2.*takes in the next rows"),
        ('x,train\na,1\n",2\n",3\n', "row 3.*takes in the next rows"),
        ('train,x\nA,"weak\nB,"strong\n', "row 2.*takes in the next rows"),
        ('train,x,y,z\n1,a,b,5\n2,",",6\n', "row 3.*takes in the next cell"),
        ("train\tx\tmodules\n1\t1.250\t3,4\n", "row 2, column 'x'.*decimal="),
        ("train;x;firmware\n1;1,250;2.1\n", "row 2, column 'x'.*decimal="),
        ("train;x;modules\n1;1.250;3,4\n", "row 2, column 'x'.*decimal="),
        ("train;x;firmware\n1;15.300;2.1\n", "row 2, column 'x'.*decimal="),
        ("train\tx\tmodules\n1\t1,250\t3,4\n", "row 2, column 'x'.*decimal="),
        ("train,x\n9.007199254740993000e+15,1\n", "row 2.*rounded"),
        ("train,x\n2.00123456e+09,1\n", "row 2.*rounded"),
    ],
)
def test_doubtful_files_are_refused(read, content, message):
    with pytest.raises(tm.DataError, match=f"log.csv.*{message}"):
        read(content)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_what_savetxt_writes(tmp_path, delimiter):
    rows = [[0, 0.5], [7, -1.25], [2001234561, 1e-7]]
    np.savetxt(tmp_path / "a", rows, delimiter=delimiter, header=f"Run 42\ntrain{delimiter}x")
    assert [[train_id, data["x"]] for _, train_id, data in tm.table(tmp_path / "a")] == rows


def test_a_bare_list_of_ids(read):
    assert read("# good trains\n1002\n\n1001\n").train_ids.tolist() == [1001, 1002]


def test_a_row_of_units_gives_the_fields_theirs(read):
    fields = read("train,delay,x\n,[ps],-\n1,0.5,2\n").fields
    assert [field.units for field in fields.values()] == ["ps", None]


def test_a_hash_may_begin_data(read):
    assert columns(read("sample,train\n#3,1\n# 4,2\n")) == {"sample": ["#3", "# 4"]}
    assert read("id,x\n#1,2\n# new day, new room\n#2,3\n", id="id").train_ids.tolist() == [
        "#1",
        "#2",
    ]


def test_none_and_sodium_are_labels_unless_they_stand_among_numbers(read):
    found = columns(read("train,a,b,c\n1,None,None,NA\n2,Na,2,\n"))
    np.testing.assert_equal(found, {"a": ["None", "Na"], "b": [np.nan, 2], "c": [np.nan] * 2})


def test_an_accent_has_one_spelling():
    frame = pd.DataFrame({"train_id": [1, 2], "sample": ["\u00e9", "e\u0301"]})
    assert columns(tm.table(frame, where={"sample": "e\u0301"})) == {"sample": ["\u00e9"] * 2}


def test_a_logbook_joins_by_run(read):
    log = read("Run No.,kelvin\n43,300\n42,280\n", id="run")
    runs = {
        number: tm.trains([0, 0], train_ids=[100 * number, 100 * number + 1]) for number in (42, 43)
    }
    joined = tm.trains({"det": tm.concat(runs, label="run"), "log": log})
    assert [data["log"] for _, _, data in joined] == [280, 280, 300, 300]


def test_each_column_has_its_own_decimal_mark(read):
    assert columns(read("train\ta\tb\n1\t0,5\t2.5\n")) == {"a": [0.5], "b": [2.5]}
    assert columns(read("train;a;b\n1;1.250;0.500\n")) == {"a": [1.25], "b": [0.5]}
    assert columns(read("train;a;b\n1;1,250;7\n")) == {"a": [1.25], "b": [7]}


def test_a_cell_may_hold_several_lines_and_an_inch_mark(read):
    found = columns(read('a,train,b\n"one\ntwo, three",1,"x\ny, z"\n5" wafer,2,"said ""no"""\n'))
    assert found == {"a": ["one\ntwo, three", '5" wafer'], "b": ["x\ny, z", 'said "no"']}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32"])
def test_a_short_text_keeps_its_signs(read, encoding):
    assert columns(read("train;x\r\n1;−0.5\r\n2;3\r\n".encode(encoding))) == {"x": [-0.5, 3]}


def test_options_settle_doubts(read):
    assert columns(read("train;x\n1;1.234\n", decimal=".")) == {"x": [1.234]}
    assert columns(read("train;x\n1;1.234\n", decimal=",")) == {"x": [1234]}
    assert columns(read('train,x\n1,"1,3"\n', text="X")) == {"x": ["1,3"]}
    assert read("train,x\n12,1\n", text=["train"]).train_ids.tolist() == ["12"]
    assert columns(read("train,x\n1,да\n".encode("cp1251"), encoding="cp1251")) == {"x": ["да"]}
    assert columns(read("train x\n1 2.5\n", sep=" ")) == {"x": [2.5]}


def test_gaps_flags_and_codes(read):
    found = columns(
        read(f"train,a,big,on,code,T,t\n1,1,{2**60 + 1},TRUE,01,1,2\n2,,,false,12,3,4\n")
    )
    np.testing.assert_equal(found.pop("a"), [1.0, np.nan])
    assert found["big"][0] == 2**60 + 1 and found.pop("big")[1] is np.ma.masked
    assert found == {"on": [True, False], "code": ["01", "12"], "T": [1, 3], "t": [2, 4]}


def test_where_and_join(read):
    chosen = read(CLEAN, where={"Split": "train", "counts": [7, 15300, 1200]})
    joined = tm.trains({"log": chosen, "x": tm.trains([10, 20, 40], train_ids=IDS)})
    assert [(data["x"], data["log.counts"]) for _, _, data in joined] == [(10, 1200), (40, 7)]
    with pytest.raises(tm.DataError, match="Did you mean 'train'"):
        read(CLEAN, where={"split": "Train"})


def test_header_alone_is_an_empty_source(read):
    assert list(read("train,x\n")) == []


def test_limits(read, tmp_path):
    with pytest.raises(tm.DataError, match="over the limit"):
        read("train,x\n" + "1,2\n" * 10_000 + "," * 10_000)
    os.truncate(tmp_path / "log.csv", table_text.MOST_BYTES + 1)
    with pytest.raises(tm.DataError, match="over the limit of 256 MiB"):
        tm.table(tmp_path / "log.csv")


def test_data_frames():
    frame = pd.DataFrame({"Train": IDS, **COLUMNS})[::-1]
    for each in (frame, frame.set_index("Train"), frame.convert_dtypes()):
        assert tm.table(each).train_ids.tolist() == IDS
        assert columns(tm.table(each)) == COLUMNS
    assert tm.table(pd.DataFrame({"id": ["10", "09"]}), id="id").train_ids.tolist() == ["09", "10"]
    for ids, message in [([1, None], "no ID"), ([1.0, 2.0**60], "no exact"), ([1, 1], "duplicate")]:
        with pytest.raises(tm.DataError, match=f"row 1.*{message}"):
            tm.table(pd.DataFrame({"train": ids, "x": 0}))


@given(
    st.dictionaries(st.integers(0, 2**64 - 1), st.floats(allow_nan=False), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_what_pandas_writes_comes_back_exactly(tmp_path_factory, rows, marks):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame = pd.DataFrame({"train": np.array(list(rows), np.uint64), "x": list(rows.values())})
    frame.to_csv(path, sep=marks[0], decimal=marks[1])
    assert {train_id: data["x"] for _, train_id, data in tm.table(path)} == rows
