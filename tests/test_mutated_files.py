"""A reader that is given a damaged file either reads it, or raises a ValueError that names the file."""

import json
import random

import pytest

from vitfast.io._tables import read_table
from vitfast.vinvl import LabelMap, load_config
from vitfast.vinvl._coco import Aliases, read_annotations

COCO = {
    "categories": [{"id": 1, "name": "cat"}],
    "attributes": [{"id": 2, "name": "red"}],
    "images": [{"id": 7, "file_name": "a.png", "width": 20, "height": 10}],
    "annotations": [{"image_id": 7, "category_id": 1, "bbox": [1, 2, 3, 4], "attributes": [2]}],
}
SETTINGS = """MODEL:
  RPN:
    ANCHOR_SIZES: (32, 64)
  ROI_HEADS:
    NMS_FILTER: 2
INPUT:
  MIN_SIZE_TEST: 600
"""


def table(path):
    return list(read_table(path, ["sentence", "label"]))


READERS = {
    "rows.tsv": (table, 'sentence\tlabel\nan "odd" one\t1\nanother\t0\n'),
    "rows.csv": (table, 'sentence,label\n"one, two",1\nanother,0\n'),
    "rows.jsonl": (table, '{"sentence": "one", "label": 1}\n{"sentence": "two", "label": 0}\n'),
    "rows.json": (table, '[{"sentence": "one", "label": 1},\n{"sentence": "two", "label": 0}]'),
    "aliases.txt": (Aliases, "cat,kitten\ndog,puppy\n"),
    "coco.json": (lambda path: read_annotations(path, path.parent), json.dumps(COCO)),
    "labelmap.json": (LabelMap.read, '{"label_to_idx": {"cat": 1}, "attribute_to_idx": {"red": 1}}'),
    "detector.yaml": (load_config, SETTINGS),
}


@pytest.mark.parametrize("name", READERS)
def test_read_or_refused_by_name(name, tmp_path):
    (read, text), path, draw = READERS[name], tmp_path / name, random.Random(name)
    (tmp_path / "a.png").touch()
    path.write_bytes(whole := text.encode())
    read(path)

    complaints = []
    for _ in range(300):
        at = draw.randrange(len(whole))
        noise = bytes(draw.choices(b'\t\r\n ",:-09e[]{}()*&!\0\xff', k=draw.randrange(3)))
        path.write_bytes(whole[:at] + noise + whole[at + draw.choice([0, 1, 4, len(whole)]) :])
        try:
            read(path)
        except ValueError as error:
            complaints.append(str(error))
    assert complaints
    assert [complaint for complaint in complaints if name not in complaint] == []
