"""The readers, on whole and on damaged files."""

import argparse
import collections
import json
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

from tests.support.oscar_files import detections, encoded, regions, write_json
from vitfast.io import write_tsv
from vitfast.oscar._data.captions import CaptionFiles, read_captions, read_word_table
from vitfast.oscar._data.corpus import open_corpus
from vitfast.oscar._data.images import Images
from vitfast.oscar._data.pickles import load_pickle
from vitfast.oscar._data.questions import read_questions, read_statements
from vitfast.oscar._inputs import Layout
from vitfast.oscar._setup import Setup, read_answers

LAYOUTS = ["count.tsv", "json.tsv", "zip.pt", "legacy.pt"]


def write_features(path, features):
    if path.suffix == ".pt":
        torch.save(features, path, _use_new_zipfile_serialization=path.stem == "zip")
    elif path.stem == "count":
        write_tsv(path, ((key, len(x), encoded(x)) for key, x in features.items()))
    else:
        records = ({"num_boxes": len(x), "features": encoded(x)} for x in features.values())
        write_tsv(path, zip(features, map(json.dumps, records), strict=True))
    return path


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_feature_layout(tmp_path, name):
    whole = torch.randn(9, 5)
    features = {7: whole[2:4], "x": whole.T[:, :5], np.int64(8): whole.half(), "none": whole[:0]}
    images = Images([write_features(tmp_path / name, features)])
    images.width = 5
    for key, expected in features.items():
        assert torch.equal(images.read(str(key)).features, expected.float())


@pytest.mark.parametrize("name", LAYOUTS)
def test_memory_does_not_grow_with_a_feature_file(tmp_path, name):
    path = write_features(tmp_path / name, {key: torch.ones(10, 2054) for key in range(200)})
    tracemalloc.start()
    images = Images([path])
    assert sum(images.read(str(key)).features[0, 0] for key in range(200)) == 200
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 8


@pytest.mark.parametrize("name", LAYOUTS)
def test_width_2048_is_explained(tmp_path, name):
    images = Images([write_features(tmp_path / name, {1: torch.ones(2, 2048)})])
    images.width = 2054
    with pytest.raises(ValueError, match=rf"{name}, (row|image) 1 has 2048 .* six position values"):
        images.read("1")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("lost", [3, 17, 33])
def test_a_truncated_file_is_an_error_with_its_row(tmp_path, name, lost):
    path = write_features(tmp_path / name, {1: torch.ones(3, 8), 2: torch.ones(3, 8)})
    os.truncate(path, path.stat().st_size - lost)

    def read():
        images = Images([path])
        images.width = 8
        images.read("2")

    with pytest.raises(ValueError, match=f"{name}(, row 2| cannot be read)"):
        read()


@pytest.mark.parametrize("name", [*LAYOUTS, "val.label.tsv", "nlvr2_val.json", "val2014_qla_mrcnn.json"])
def test_mutated_files_are_read_or_refused_by_name(files, name):
    path, draw = files / name, random.Random(0)
    whole = (write_features(path, {500: regions(500)}) if name in LAYOUTS else path).read_bytes()
    if name.endswith(".json"):
        whole = json.dumps(json.loads(whole)[:2]).encode()

    def read():
        if name.endswith(".json"):
            return (read_statements if "nlvr2" in name else read_questions)(path)
        images = Images([path]) if name in LAYOUTS else Images([files / "val.feature.tsv"], [path])
        images.require("500", name, tags=name not in LAYOUTS)
        return images.read("500")

    complaints = []
    for _ in range(60):
        at = draw.randrange(min(len(whole), 400))
        path.write_bytes(whole[:at] + bytes([draw.choice(b'\t\n"-9[{\0\xff')]) + whole[at + 1 :])
        path.with_suffix(".lineidx").unlink(missing_ok=True)
        try:
            read()
        except ValueError as error:
            complaints.append(str(error))
    assert complaints
    assert all(name in complaint for complaint in complaints)


def test_features_and_labels_whose_keys_disagree(files):
    write_tsv(files / "val.label.tsv", [(key, "[]") for key in (500, 502, 501)])
    with pytest.raises(
        ValueError, match=r"val.label.tsv, row 2: the key is '502', but .*val.feature.tsv has '501'"
    ):
        CaptionFiles(files / "val.yaml").images(tags=True)
    write_tsv(files / "val.label.tsv", [(500, "[]")])
    with pytest.raises(ValueError, match=r"val.feature.tsv, row 2: .*val.label.tsv has no such row"):
        CaptionFiles(files / "val.yaml").images(tags=True)


def test_a_stale_map_of_rows(files):
    write_json(files / "imageid2idx.json", {"100": 1})
    with pytest.raises(
        ValueError, match=r"features.tsv, row 2: the key is '101', but .*imageid2idx.json says"
    ):
        Images([files / "features.tsv"]).read("100")


def test_a_detectors_output_is_no_feature_file(files):
    with pytest.raises(ValueError, match=r"row 1: .*six position values"):
        Images([files / "predictions.tsv"]).first_width()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("dump", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_cannot_run_code(files, dump):
    dump({"yes": Trap()}, files / "answers.pkl")
    with pytest.raises(ValueError, match="mkdir, and only plain data"):
        read_answers(files / "answers.pkl")
    assert not (files / "sprung").exists()


def test_plain_pickles(tmp_path):
    words = {
        "document_frequency": collections.defaultdict(float, {("a", "b"): 2.0}),
        "ref_len": np.float64(9),
    }
    (tmp_path / "words.p").write_bytes(pickle.dumps(words, protocol=2))
    assert load_pickle(tmp_path / "words.p") == words
    (tmp_path / "label2ans.pkl").write_bytes(pickle.dumps({0: "yes", 1: "no"}))
    with pytest.raises(ValueError, match="as in ans2label"):
        read_answers(tmp_path / "label2ans.pkl")


@pytest.mark.parametrize(("scst", "length"), [(False, 60), (True, 75)])
def test_the_originals_training_arguments_give_the_layout(tmp_path, scst, length):
    lengths = {"max_seq_length": 60, "max_seq_a_length": 35, "max_gen_length": 20, "max_img_seq_length": 9}
    flags = argparse.Namespace(**lengths, scst=scst, add_od_labels=False, do_lower_case=False)
    flags.device = torch.device("cuda", 3)
    torch.save(flags, tmp_path / "training_args.bin", _use_new_zipfile_serialization=scst)
    expected = Setup("caption", Layout(length, 9, 35, use_tags=False), do_lower_case=False)
    assert Setup.for_inference(tmp_path, "caption") == expected


def test_every_form_of_captions(tmp_path):
    records = [{"image_id": 1, "caption": "a"}, {"image_id": "1", "caption": "b"}]
    for stored in (records, {"images": [], "annotations": records}, {1: ["a", "b"]}, {1: '["a", "b"]'}):
        write_json(tmp_path / "x.json", stored)
        torch.save(stored, tmp_path / "x.pt")
        assert (
            read_captions(tmp_path / "x.json") == read_captions(tmp_path / "x.pt") == [("1", "a"), ("1", "b")]
        )


def test_answers_whose_order_is_not_that_of_their_ids_are_named(tmp_path):
    (path := tmp_path / "answers.json").write_text(json.dumps({"yes": 0, "no": 1}, sort_keys=True))
    with pytest.raises(ValueError, match="ids do not rise"):
        read_answers(path)
    assert read_answers(path, ordered=False) == {"no": 1, "yes": 0}


def test_a_list_of_captions_in_utf_16_is_refused_with_the_remedy(tmp_path):
    (path := tmp_path / "x.json").write_text('[{"image_id": 7, "caption": "a café"}]', "utf-16")
    with pytest.raises(ValueError, match=r"x\.json: not UTF-8 text .*save it as UTF-8"):
        read_captions(path)


def test_word_tables(tmp_path):
    (tmp_path / "x.tsv").write_bytes('dog\t"dog, dogs"\r\n\r\n"Cat" \tcat\t\r\n'.encode("utf-8-sig"))
    assert read_word_table(tmp_path / "x.tsv") == {"dog": ["dog", "dogs"], "cat": ["cat"]}


def test_a_corpus_of_several_sets_with_chunks_and_questions(tmp_path):
    for folder, key in (("store/coco", 5), ("store/cc/3", 6)):
        write_tsv(tmp_path / folder / "features.tsv", [(key, len(regions(key)), encoded(regions(key)))])
    both = {"objects": detections("guess"), "gt_objects": detections("cat", "hot dog")}
    write_tsv(
        tmp_path / "tags/predictions_gt.tsv", [(5, json.dumps(both)), (6, json.dumps(detections("sky")))]
    )
    write_tsv(tmp_path / "tags/QA_fileB.tsv", [(77, json.dumps({"labels": ["two"]}))])
    references = [("coco_5", "coco_5"), ("sbu_1_2", "sbu_2"), ("cc_3_6", "cc_6"), ("coco_5", "coco_qa_5_77")]
    write_tsv(tmp_path / "rows.tsv", [(*pair, "text") for pair in [*references, ("coco_5", "coco_6")]])
    (tmp_path / "corpus.yaml").write_text(
        "corpus: coco_googlecc\ncorpus_file: rows.tsv\nimage_label_path: {coco: tags, googlecc: tags}\n"
        "image_feature_path: {coco: coco, googlecc: cc, sbu: absent}\n"
    )
    corpus = open_corpus(tmp_path / "corpus.yaml", tmp_path / "store")
    assert [corpus.names(corpus[row]) for row in range(3)] == [["cat", "hot dog"], ["sky"], ["two"]]
    assert torch.equal(corpus.image(corpus[1], []).features, regions(6))
    with pytest.raises(ValueError, match=r"rows.tsv, row 5: coco_5 and coco_6 are not of the same image"):
        corpus[3]
