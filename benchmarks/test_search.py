"""`vitfast search` on a large folder. The encoder is tiny but for its width, so what is left is the index."""

import multiprocessing
import resource
import statistics
import time

import pytest
import torch
from PIL import Image

from tests.support.towers import save_towers
from vitfast.vinvl import PhotoIndex

PICTURES, WIDTH = 100_000, 768  # as SigLIP's vectors
SLACK, NAME = 20, 400  # MB by which two runs' allocators may differ, and bytes for a file's name


@pytest.mark.cpu_row
def test_query(record, tiny, tmp_path, monkeypatch):
    """Each query opens the index anew, as the command does. Its files are in the system's cache."""
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "0.png")
    index = PhotoIndex(folder, save_towers(tmp_path / "encoder", width=WIDTH), tmp_path / "index")
    index.update()
    with index._store() as store:
        for start in range(0, 1000 if tiny else PICTURES, 1000):
            names = [f"{start}/{number}.jpg" for number in range(1000)]
            vectors = torch.nn.functional.normalize(torch.randn(1000, WIDTH))
            store.add(dict(zip(names, vectors, strict=True)), [(name, "", name) for name in names])
    monkeypatch.setattr(index._towers, "text", lambda _: vectors[7])
    times = []
    for _ in range(7):
        began = time.perf_counter()
        hits = index.search("a")
        times.append(time.perf_counter() - began)
        assert hits[0].image == folder / names[7]
    name = f"`search`, a query over {PICTURES:,} pictures, beside the text encoder and the look at the folder"
    record(name, 1000 * statistics.median(times), "ms", at_most=200)


def peak_of_indexing(folder, encoder):
    assert PhotoIndex(folder, encoder, folder / ".index", batch_size=100).update().unreadable == 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


@pytest.mark.cpu_row
def test_memory_while_indexing(record, tiny, tmp_path):
    sizes, encoder = (10, 20) if tiny else (2000, 20_000), save_towers(tmp_path / "encoder", width=WIDTH)
    for count in sizes:
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            Image.new("RGB", (32, 32), tuple(number.to_bytes(3))).save(folder / f"{number}.png")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    with processes.Pool(1, maxtasksperchild=1) as pool:
        small, large = (pool.apply(peak_of_indexing, (tmp_path / str(count), encoder)) for count in sizes)
    allowed = round(SLACK + NAME * (sizes[1] - sizes[0]) / 1e6)
    record("`search`, memory added by ten times the pictures", max(large - small, 0), "MB", at_most=allowed)
