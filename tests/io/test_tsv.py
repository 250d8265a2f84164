import pickle

import pytest

from vitfast.io import _tsv
from vitfast.io._tsv import TsvFile, write_tsv

ROWS = [["a", "1", '{"x": "é"}'], ["bé", "22", ""], ["c", "333", "last"]]
TEXT = "".join("\t".join(row) + "\n" for row in ROWS)


@pytest.fixture
def path(tmp_path):
    write_tsv(tmp_path / "x.feature.tsv", ROWS)
    return tmp_path / "x.feature.tsv"


def test_rows_keys_and_index(path):
    file = pickle.loads(pickle.dumps(TsvFile(path)))
    assert (list(file), list(file.keys()), file[1]) == (ROWS, ["a", "bé", "c"], ROWS[1])
    assert path.with_name("x.feature.lineidx").read_text() == "0\n16\n24\n"


@pytest.mark.parametrize(
    "text",
    [TEXT, TEXT[:-1], "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), "\n" + TEXT.replace("\n", "\n\n")],
    ids=["plain", "unended", "bom", "crlf", "empty-lines"],
)
def test_a_missing_index_is_built(tmp_path, text):
    (path := tmp_path / "x.tsv").write_bytes(text.encode())
    assert list(TsvFile(path)) == ROWS
    assert path.with_suffix(".lineidx").exists()
    assert list(TsvFile(path).keys()) == ["a", "bé", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "d\t4\n", "row 3 is not where"),
        ("z" + TEXT, "row 1 is not where"),
        (TEXT[:18], "ends before row 3"),
    ],
)
def test_a_stale_index_is_noticed(path, text, message):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=rf"x.feature.lineidx does not fit .*{message}"):
        TsvFile(path)


def test_a_wrong_offset_between_the_sampled_rows_is_noticed_on_reading(tmp_path):
    write_tsv(path := tmp_path / "x.tsv", [(f"{i:03}", "value") for i in range(200)])
    index = path.with_suffix(".lineidx")
    index.write_text(index.read_text().replace("\n50\n", "\n52\n"))
    file = TsvFile(path)
    for row in (4, 5):
        with pytest.raises(ValueError, match=f"row {row + 1} is not where"):
            file[row]


def test_a_row_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(_tsv, "LONGEST_ROW", 12)
    path.with_suffix(".lineidx").unlink()
    with pytest.raises(ValueError, match="row 1: over 12 bytes"):
        TsvFile(path)


def test_a_field_cannot_break_the_file(path):
    with pytest.raises(ValueError, match="tab or a line break"):
        write_tsv(path, [["fine"], ["two\nlines"]])
    assert list(TsvFile(path)) == ROWS
