"""Delimited files, as people and programs save them."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bbvi.data.read import read_table
from bbvi.data.readers import delimited
from bbvi.errors import InputError

CLEAN = "site,mass,count\nÉvora,1234.5,3\nFaro,-0.25,\nÉvora,7,12\n"
EXPECTED = {"site": ["Évora", "Faro", "Évora"], "mass": [1234.5, -0.25, 7], "count": [3, None, 12]}
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def cells(table):
    def decode(name, value):
        if name in table.levels:
            return table.levels[name][value] if value >= 0 else None
        return None if np.isnan(value) else value

    return {name: [decode(name, value) for value in column] for name, column in table.columns.items()}


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="data [é].csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return save_and_read


SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": CLEAN.replace("1234", "1\u202f234"),
    "minus sign": CLEAN.replace("-", "−"),
    "accounting": CLEAN.replace("-0.25", "(0.25)"),
    "currency": CLEAN.replace("1234", "$1234").replace("-", "-$").replace(",7", ",$7"),
    "padding": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "separate accent": CLEAN.replace("É", "E\u0301", 1),
    "title": "Survey of 2020,,\n,,\n" + CLEAN,
    "export details": "Exported:,2020\nSource: a, b, c, d\n\n" + CLEAN,
    "comments": "# one, two\n" + CLEAN.replace("Faro", "# three, four, five, six\nFaro"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "units row": CLEAN.replace("count\n", "count\n,kg,\n"),
    "ruled header": CLEAN.replace("count\n", "count\n----,----,-----\n"),
    "empty lines": CLEAN.replace("Faro", "\n  \nFaro") + ",,\n",
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "footnote": CLEAN + "Source: the survey,,\n",
    "average and total": CLEAN + "Average,413.75,7.5\nTotal,1241.25,15\n",
    "total": CLEAN + "Total,1241.25,15\n",
    "index": "".join(f"{i},{line}\n" for i, line in zip(["", 0, 1, 2], CLEAN.splitlines(), strict=True)),
    "write.table": '"site" "mass" "count"\n"1" "Évora" 1234.5 3\n"2" "Faro" -0.25 NA\n"3" "Évora" 7 12\n',
    **{
        f"missing as {word}": CLEAN.replace(",\n", f",{word}\n")
        for word in ("NA", "#N/A", "None", "-", "***")
    },
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_every_way_of_saving_gives_the_same_table(read, content):
    table = read(content)
    assert cells(table) == EXPECTED
    assert not table.faults


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5 2\n3 4\n", {"x1": [1.5, 3], "x2": [2, 4]}),
        ("# a b\n1.5 2\n3 4\n", {"a": [1.5, 3], "b": [2, 4]}),
        ("0,1\n1.5,2\n", {"0": [1.5], "1": [2]}),
        ("land,2019,2020\nA,1,2\n", {"land": ["A"], "2019": [1], "2020": [2]}),
        ("Title, with, commas\n\na;b\n1,5;2\n2,5;3\nSource: us\n", {"a": [1.5, 2.5], "b": [2, 3]}),
        ("Title\na,b\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4]}),
        ("sep=,\nx\n1\n2\n", {"x": [1, 2]}),
        ("x\n5,5%\n2,5%\n", {"x": [5.5, 2.5]}),
        ("x\n1,5\n2\n", {"x": [1.5, 2]}),
        ("town,y\nLa\u00a0Paz,1\nLa Paz,2\n", {"town": ["La Paz", "La Paz"], "y": [1, 2]}),
        ("text\nWell, yes\nNo, no, no\n", {"text": ["Well, yes", "No, no, no"]}),
        ('text\n"Hi," she said\nBye\n', {"text": ['"Hi," she said', "Bye"]}),
        ("one document a line here\nand another\n", {"x1": ["one document a line here", "and another"]}),
        ('text,y\n"# A\nB",1\n#fff,0\n', {"text": ["# A\nB", "#fff"], "y": [1, 0]}),
        ("a,b\nNA,NA\nTRUE,None\nfalse,-\n,+\n", {"a": [None, 1, 0, None], "b": [None, "None", "-", "+"]}),
        (
            "id\n1234567890123456788\n1234567890123456789\n",
            {"id": ["1234567890123456788", "1234567890123456789"]},
        ),
        ("400,402,404,406\n1,5,3,2\n", {"400": [1], "402": [5], "404": [3], "406": [2]}),
        ("a, kg;b, m\n1,5;2,5\n", {"a, kg": [1.5], "b, m": [2.5]}),
        ("n,tags\n1,a;b;c\n2,c;d;e\n", {"n": [1, 2], "tags": ["a;b;c", "c;d;e"]}),
        ("x\n" + "1 week\n2 weeks\n" * 2, {"x": ["1 week", "2 weeks"] * 2}),
        ("g,y\nGood,1\nPoor,3\nAverage,2\n", {"g": ["Good", "Poor", "Average"], "y": [1, 3, 2]}),
        ("t\n1970-01-02T12:00Z\n1970-01-02 08:00:00+02:00\n", {"t": [1.5, 1.25]}),
        (",y\n0.5,1\n1.5,2\n", {"column1": [0.5, 1.5], "y": [1, 2]}),
        ("g,y\nA,1\nTotal,1\nA,2\nTotal,2\n", {"g": ["A", "Total", "A", "Total"], "y": [1, 1, 2, 2]}),
    ],
)
def test_unusual_tables(read, content, expected):
    assert cells(read(content)) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, EXPECTED),
        (CLEAN.encode("utf-16"), {"encoding": "cp1252"}, EXPECTED),
        (CLEAN.replace(",", ":"), {"delimiter": ":"}, EXPECTED),
        ("a,b,c\n" + CLEAN, {"header": 2}, EXPECTED),
        ("7,3\n1,2\n", {"header": True}, {"7": [1], "3": [2]}),
        ("u,v\nw,x\n", {"header": False}, {"x1": ["u", "w"], "x2": ["v", "x"]}),
        ("a;b\n1,250;1\n", {"decimal": "comma"}, {"a": [1.25], "b": [1]}),
        ("a;b\n1,250;1\n", {"decimal": "point"}, {"a": [1250], "b": [1]}),
        ("a\n-200.0\nlost\n1\n", {"missing": [-200, "lost"]}, {"a": [None, None, 1]}),
        ("Zip,n\n007,1.0\n12,2.0\n", {"as_text": ["zip", "n"]}, {"Zip": ["007", "12"], "n": ["1", "2"]}),
    ],
)
def test_options(read, content, options, expected):
    table = read(content, **options)
    assert cells(table) == expected
    assert not table.faults


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b\n", {}, "no data rows"),
        ("a,a\n1,2\n", {}, "'a' appears twice"),
        ("a,b\n1,2\n\n3,4,5\n", {}, "line 4 has 3 field"),
        ("a,b,c\n1,2,3\n4,5\n", {}, "line 3 has 2 field"),
        ('a,b\n1,"x\n2,y\n', {}, "line 2 has a quote"),
        (CLEAN.encode("cp1252"), {}, "data.encoding=cp1252"),
        (bytes(range(256)), {}, "binary"),
        (gzip.compress(CLEAN.encode())[:-12], {}, "Compressed file ended"),
        (",".join("a" * 20_001), {}, "limit is 20,000"),
        (CLEAN, {"encoding": "klingon"}, "data.encoding=klingon"),
        (CLEAN, {"delimiter": "::"}, "data.delimiter"),
        (CLEAN, {"decimal": ";"}, "data.decimal"),
        (CLEAN, {"header": 0}, "data.header"),
        (CLEAN, {"header": 9}, "data.header=9"),
        ("[1]", {"name": "a.json"}, "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named_in_one_line(read, content, options, message):
    with pytest.raises(InputError, match=message) as raised:
        read(content, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("word", ["lots", "inf", "#DIV/0!", "1,5"])
def test_a_stray_word_spoils_only_its_column(read, word, rows):
    table = read("x,y\n" + "".join(f"{i}.5,1.{i:03}\n" for i in range(rows)) + f'1,"{word}"\n')
    assert table.find("x") == "x"
    assert not table.levels
    with pytest.raises(InputError, match=f"'{word}' in data row {rows + 1},"):
        table.find("y")


@pytest.mark.parametrize("content", ["a;b\n1,250;1\n", "a;b\n1.250;1\n", "a\tb\n1,250\t1\n"])
def test_an_ambiguous_mark_is_not_guessed(read, content):
    assert "data.decimal" in read(content).faults["a"]


def test_notes_tell_what_was_left_out(read):
    table = read("Title\n,x,y,gone\n0,1,2,\n,,,\n1,3,4\n")
    assert cells(table) == {"x": [1, None, 3], "y": [2, None, 4]}
    for words, note in zip(["'Title'", "unnamed first", "'gone'"], table.notes, strict=True):
        assert words in note
    with pytest.raises(InputError, match="'gone' has no values"):
        table.find("gone")


def test_a_clean_file_needs_no_notes(read):
    assert read(CLEAN).notes == ()


def test_mistakes_deep_in_a_long_file_are_found(read):
    start = "x,name\n" + "1,a\n" * 5000
    with pytest.raises(InputError, match="line 5002 has a quote"):
        read(start + '2,"b\n3,c\n')
    with pytest.raises(InputError, match=r"data\.encoding"):
        read(start.encode() + b"2,\xe9\n")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_memory_is_counted_by_cells_and_unpacked(read, monkeypatch, pack):
    content = pack(b"a,b,c,d\n" + b"1,2,3,4\n" * 200_000)  # 1.6 MB; 6.4 MB as floats, and Arrow has a copy
    monkeypatch.setattr("bbvi.memory.available", lambda: 12_000_000)
    with pytest.raises(InputError, match=r"12 MB is free\. Save it as Parquet"):
        read(content)
    monkeypatch.setattr("bbvi.memory.available", lambda: 30_000_000)
    assert len(read(content)) == 200_000


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(
    ("head", "rows", "expected"),
    [
        ("x\n", "1\n\n3\n4\n", [1, None, 3, 4]),
        ("x\n", '""\n2\n""\n', [None, 2, None]),
        ("Title\n\nx\n", "1\n2\n3\n", [1, 2, 3]),
        ("x\r\r\n", "1\r\r\n2\r\r\n", [1, 2]),
        ("x,z\n", ",\n2,1\n,\n4,1\n,\n", [None, 2, None, 4, None]),
        ("x,z\n", "1,1\n\n2,1\n", [1, 2]),
        ("x,z\n", "<0.5,<1\n2,1\n3,1\n", [None, 2, 3]),
        ("x,z\n", "lost,refused\n2,1\n3,1\n", [None, 2, 3]),
    ],
)
def test_every_new_row_keeps_its_place(read, head, rows, expected, repeats):
    assert cells(read(head + rows * repeats + "\n", trained={}))["x"] == expected * repeats


def shops(count):
    rows = [(f"S{i}", 1 + i % 7, 2.5 * i) for i in range(count)]
    sums = f"{sum(row[1] for row in rows)},{sum(row[2] for row in rows)}"
    return "shop,staff,sales\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows), sums


@pytest.mark.parametrize("count", [12, 300])
@pytest.mark.parametrize(
    ("tail", "extra"),
    [
        ("Total,{}\nAverage,4,9\n", 0),
        (",,\nMean:,4,9\nMax,7,9\nStd. dev.,1,1\nTOTAL,{}\nSource: the tills,,\n", 0),
        ("Average,4,9\n", 0),
        ("Yhteensä,{}\n", 0),
        (",{}\nMedian,4,9\n", 0),
        ("Max,4,9\n", 1),
        ("Total Recall,4,9\n", 1),
    ],
)
def test_summaries_are_not_data(read, count, tail, extra):
    text, sums = shops(count)
    assert len(read(text + tail.format(sums))) == count + extra


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (shops(12)[0] + "Total,1,1\nTarget,2,2\n", "'total' may be data or a summary"),
        (shops(12)[0] + "Max,1,1\nTotal,2,2\n", "'max' may be data or a summary"),
        (shops(300)[0].replace("S0,", "Total,"), "'total' may be data or a summary"),
        ("rating,y\n" + "Good,1\nPoor,2\n" * 6 + "Average,3\n", "'average' may be data or a summary"),
        ("x,y\n" + "a,1\n" * 9 + "b,9\n", "'b' may be data or a summary"),
        ("x\n" + "2.5\n" * 300 + "750\n", "'750.0' may be data or a summary"),
        ("0,1\n5,3\n2,2\n", "data.header=true or"),
        ("0\n1.5\n0\n", "data.header=true or"),
        ("A,1990,2001\nB,1985,1999\n", "data.header=true or"),
        ("a,b;c\n" + "1,2;3;4\n1,2,3;4\n1,2;3\n" * 2, "set data.delimiter"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_guess_that_could_change_the_result_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("usual", "odd"), [("{}%", "0.25"), ("{} kg", "110 lb"), ("${}", "€5"), ("{}", "5 kg"), ("{} kg", "7")]
)
@pytest.mark.parametrize("odd_rows", [1, 20])
def test_a_column_has_one_unit(read, usual, odd, odd_rows):
    text = "id,x\n" + "".join(f"a,{usual.format(i + 5)}\n" for i in range(30))
    assert read(text + "a,0\n").find("x") == "x"
    assert f"{odd!r} in data row 31" in read(text + f"a,{odd}\n" * odd_rows).faults["x"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("top", ["", 'Title\r\n\r\nsite;"body\r\nmass"\r\n'])
def test_a_long_regular_file_never_needs_the_slow_parser(read, monkeypatch, encoding, top):
    monkeypatch.delattr(delimited, "_parse_any")
    table = read((top + "É;1,5\r\nF;NA\r\n" * 150).encode(encoding), encoding="cp1252")
    assert list(cells(table).values()) == [["É", "F"] * 150, [1.5, None] * 150]


@settings(SEEDED, max_examples=40)
@given(
    rows=st.lists(
        st.tuples(
            st.from_regex(r"[a-dé]([a-d ,;\t\"\n]{0,6}[a-d])?", fullmatch=True),
            st.none() | st.floats(-1e15, 1e15),
            st.integers(-(10**9), 10**9),
        ),
        min_size=1,
        max_size=5,
    ),
    repeats=st.sampled_from([1, 210]),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_saves_comes_back(read, rows, repeats, delimiter, decimal, quoting, encoding):
    rows = [("a", 0.5, 1), *rows] * repeats
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(["name", "x", "n"])
    writer.writerows((name, "" if x is None else repr(x).replace(".", decimal), n) for name, x, n in rows)
    table = read(text.getvalue().encode(encoding))
    assert list(zip(*cells(table).values(), strict=True)) == rows
    assert not table.faults


@settings(SEEDED, max_examples=200)
@given(st.lists(st.sampled_from([*',,;\t\n\n\n "#1.a-$', "# ", "NA", "Total", "2,5", "\r"]), max_size=25))
def test_any_text_is_a_table_or_an_input_error(read, pieces):
    try:
        table = read("".join(pieces))
    except InputError:
        return
    assert {len(column) for column in table.columns.values()} == {len(table)}
