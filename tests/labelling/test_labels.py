import pytest

from tests.vit_bert.world import tokenizer
from vitfast.io import Row
from vitfast.labelling._labels import REGRESSION, LabelColumn
from vitfast.labelling._sentences import Sentences, Tokens


def column(labels, classes=None, name="label"):
    return LabelColumn(
        "t.csv", name, [Row(line, {name: text}) for line, text in enumerate(labels, 2)], classes
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "-1"], ["-1", "1"]),
        (["none", "Hate"], ["Hate", "none"]),
        (["Science, tech", "World"], ["Science, tech", "World"]),
        (["Sci/Tech", "card_arrival"], ["card_arrival", "Sci/Tech"]),
        (["10001", "00501"], ["00501", "10001"]),
        (["038.11", "V30.1", "007.1"], ["007.1", "038.11", "V30.1"]),
        (["0.5", "2", "-1"], REGRESSION),
    ],
)
def test_classes_that_are_found(labels, classes):
    assert column(labels).classes == classes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "1", "2", "-1"], "line 5: label '-1' usually means no label"),
        (["3.1", "3.10"], "line 3: label '3.10' may or may not be the '3.1' of line 2"),
        (["7", "8", "007"], "line 4.*may or may not be"),
        (["a_b", "c", "a-b"], "line 4.*may or may not be"),
        (["0", "1", "-100"], "line 4.*no label"),
        (["yes", "-", "no"], "line 3: the label is missing"),
        (["0", "1,2", "2"], "line 3.*two labels"),
        (["joy", "joy; fear"], "line 3.*several labels"),
        (["1", "1 2"], "line 3.*several labels"),
        (["[1, 2]", "[3]"], "line 2.*several labels"),
        (["yes", "no", "Label", "no"], "line 4.*repeats the header"),
        (["0", "1", "Total", "1"], "line 4.*other kind"),
        (["0", "1"] * 20 + ["0.5"], "line 42.*fraction"),
    ],
)
def test_what_is_no_class_is_refused_by_line(labels, message):
    with pytest.raises(ValueError, match=message):
        column(labels)


@pytest.mark.parametrize("labels", [["-1", "0", "1"], ["0", "1"] * 40 + ["80"]])
def test_a_doubtful_class_is_named(labels):
    with pytest.warns(UserWarning, match="t.csv, line"):
        column(labels)


@pytest.mark.parametrize("labels", [["Spam", "ham", "spam"], ["1", "0", "1.0"]])
def test_two_spellings_that_are_taken_for_one_class_are_named(labels):
    with pytest.warns(UserWarning, match=f"line 4: label '{labels[2]}' is taken for '{labels[0]}'"):
        assert column(labels).targets == [1, 0, 1]


def test_the_user_has_the_last_word():
    assert column(["3.10", "3.1", "a", "A"], ["3.1", "3.10", "A", "a"]).targets == [1, 0, 3, 2]
    assert column(["2", "-1", "3+"], ["-1", "2", "3+"]).targets == [1, 0, 2]
    assert column(["1,5", "2"], REGRESSION).targets == column(["1,5", "2"], name="score").targets == [1.5, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("text,label\na,0\nb,2\nc,1\nTotal,3\n", "line 5: label '3' is the total"),
        ("sentence1,sentence2,score\na,b,1.5\nb,c,4\n,,2.75\n", "line 4: label '2.75' is the total"),
        ("text,label\n,0\n,1\n", "the column text is empty"),
    ],
)
def test_what_a_spreadsheet_adds_or_loses_is_refused(tmp_path, table, message):
    (path := tmp_path / "t.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        Sentences(path, Tokens(tokenizer(), 16))


def test_a_last_sentence_may_be_the_word_total(tmp_path):
    (path := tmp_path / "t.csv").write_text("text,label\na,1\nb,1\nc,0\ntotal,0\n")
    assert Sentences(path, Tokens(tokenizer(), 16)).labels == [1, 1, 0, 0]
