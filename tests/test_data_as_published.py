"""Data sets as they are published: with splits, versions, unused bits, boxes, or in Parquet."""

import io
import json
import struct
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from test_dataset_formats import NAMES, OTHER, assert_whole, write_table, zipped
from test_datasets import IMAGES, LABELS, NCHW, PETS, numbered_set, write_folder

from dawa_core import DawaError, DawaWarning, InputShape, Preprocessing, load_dataset, read_image
from dawa_core.data.imagenet import imagenet_indices, imagenet_names
from dawa_core.data.labels import find_label
from dawa_core.data.robustbench import robustbench_numbers

pytestmark = pytest.mark.filterwarnings("error::dawa_core.DawaWarning")

GREY = IMAGES[..., 0]


def write_splits(folder, header, row, words, inside=("a", "b")):
    """OTHER for training, and then IMAGES for testing."""
    lines = [header]
    for images, word, part in zip((OTHER, IMAGES), words, inside, strict=True):
        write_folder(folder / part, PETS, images)
        for n, name in enumerate(NAMES):
            lines.append(row.format(path=f"{part}/{name}/{n}.png", name=name, y=LABELS[n], s=word))
    (folder / "all.csv").write_text("\n".join(lines))
    return folder / "all.csv"


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("class id,filepaths,labels,data set", "{y},{path},{name},{s}", ("train", "test")),
        ("path,emotion,Usage", "{path},{y},{s}", ("Training", "PublicTest")),
        ("", "{path},{s},{name}", ("train", "valid")),
        ("path,label,is_valid", "{path},{name},{s}", ("False", "True")),
        ("path;label;is_training_img", "{path};{name};{s}", ("1", "0")),
        ("path,label,is_train", "{path},{name},{s}", ("Y", "N")),
        ("path,label,dataset", "{path},{name},{s}", ("train", "holdout")),
        ("path,label,phase", "{path},{name},{s}", ("trainval", "test")),
        ("path,label,source", "{path},{name},{s}", ("train_images", "test_images")),
        ("path,split", "{path},{s}", ("train", "test")),
    ],
)
def test_a_table_of_splits_gives_its_test_images(tmp_path, header, row, words):
    table = write_splits(tmp_path, header, row, words)
    if header == "path,split":  # Both folders vary, so neither is known to be the class.
        with pytest.raises(DawaError, match="no column of true labels"):
            load_dataset(table)
        table = write_splits(tmp_path / "named", header, row, words, inside=words)
    with pytest.warns(DawaWarning, match="split is taken, which leaves out 6 images"):
        assert_whole(table)
        assert np.array_equal(load_dataset(table, train=True).pixels.permute(0, 2, 3, 1), OTHER)
    assert torch.equal(load_dataset(f"{table}@train").images(), NCHW.flip(0))
    assert len(load_dataset(f"{table}@all")) == 12


def test_splits_in_paths_and_in_arrays(tmp_path):
    table = write_splits(tmp_path / "set", "file,label", "{path},{name}", "ab", ("train", "test"))
    images, labels = np.concatenate([OTHER, IMAGES]), np.tile(LABELS, 2)
    np.savez(tmp_path / "a.npz", images=images, labels=labels, split=["train"] * 6 + ["test"] * 6)
    for split, part in (("train", OTHER), ("test", IMAGES)):
        write_folder(tmp_path / "inside", [f"{pet}/{split}" for pet in PETS], part)
    for source in (table, tmp_path / "a.npz", tmp_path / "inside"):
        with pytest.warns(DawaWarning, match="the test split is taken"):
            assert_whole(source)
    np.savez(tmp_path / "b.npz", x_test=OTHER, y_test=LABELS, x_valid=IMAGES, y_valid=LABELS)
    assert_whole(f"{tmp_path}/b.npz@val")
    with pytest.raises(DawaError, match="has no train split"):
        load_dataset(f"{tmp_path}/b.npz@train")


def test_a_table_of_training_images_says_so_and_a_licence_is_no_split(tmp_path):
    row = "{path},{name},{s}"
    with pytest.warns(DawaWarning, match="holds only training images"):
        load_dataset(write_splits(tmp_path / "a", "file,label,split", row, ["train"] * 2))
    licences = write_splits(tmp_path / "b", "file,label,usage", row, ["paid", "free"])
    assert len(load_dataset(licences)) == 12


def test_arrays_that_keep_their_splits_apart_are_not_taken_for_all(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=OTHER, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    with pytest.raises(DawaError, match="keeps its splits apart"):
        load_dataset(tmp_path / "a.npz@all")


def test_labels_from_1_beside_their_names_can_be_shifted(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=[1, 2, 3] * 2, classes=list("abc"))
    with pytest.raises(DawaError, match="@minus1"):
        load_dataset(tmp_path / "a.npz")
    data = load_dataset(tmp_path / "a.npz@minus1", class_names=list("cba"))
    assert data.labels.tolist() == [2, 1, 0] * 2


@pytest.mark.parametrize(("labels", "indices"), [([1, 2, 3], [1, 2, 3]), ([1, 2, 5], [0, 1, 4])])
def test_numbers_are_the_names_1_to_5_only_if_there_is_a_5(tmp_path, labels, indices):
    np.savez(tmp_path / "a.npz", images=IMAGES[:3], labels=labels)
    assert load_dataset(tmp_path / "a.npz", class_names=list("12345")).labels.tolist() == indices


def test_imagenets_ids_match_its_names_with_one_more_at_the_end():
    assert find_label("n01443537", [*imagenet_names(), "other"]) == 1


def test_numbered_splits_are_asked_about(tmp_path):
    table = write_splits(tmp_path, "file,label,partition", "{path},{name},{s}", "02")
    with pytest.raises(DawaError, match=r"no test split, only 0, 2.*all\.csv@2"):
        load_dataset(table)
    assert_whole(f"{table}@2")
    with pytest.raises(DawaError, match="marks no images as splits"):
        load_dataset(f"{tmp_path}/a@test")


def test_labels_that_count_from_one(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=LABELS + 1)
    assert_whole(f"{tmp_path}/set.npz@minus1")
    assert load_dataset(f"{tmp_path}/set.npz@plus1").labels.tolist() == (LABELS + 2).tolist()


def test_an_at_sign_may_be_part_of_a_name(tmp_path):
    assert_whole(write_folder(tmp_path / "pets@2x"))


@pytest.mark.parametrize("limit", [10, 60, 100, 290])
def test_a_limit_takes_every_severity_alike(limit):
    labels = torch.randint(10, (60,), generator=torch.Generator().manual_seed(0)).repeat(5)
    rows = load_dataset(numbered_set(labels), limit=limit).pixels.flatten().long()
    assert len(rows.unique()) == limit
    assert len((rows % 60).unique()) == min(limit, 60)
    assert ((rows // 60).bincount(minlength=5) - limit / 5).abs().max() <= 2


def test_folders_of_severities_are_not_classes(tmp_path):
    for severity in "12345":
        write_folder(tmp_path / severity, list(imagenet_indices())[:3])
    with pytest.raises(DawaError, match=r"holds versions of a set \(1, 2, 3, 4, 5\)"):
        load_dataset(tmp_path)


def deep_png(values):
    """Pillow cannot write 16-bit colours."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def at_depth(levels, bits):
    return np.round(levels / 255 * (2**bits - 1)).astype(np.uint16)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_unused_bits_are_asked_about(tmp_path, bits):
    folder = write_folder(tmp_path / "scans", PETS, at_depth(GREY, bits))
    colour = tmp_path / "colour.png"
    colour.write_bytes(deep_png(at_depth(IMAGES[0], bits)))
    for read in (lambda: load_dataset(folder), lambda: read_image(colour, (3, 8, 10))):
        with pytest.raises(DawaError, match=rf"run only to [0-9,]+ of 65,535.* with @{bits}bit"):
            read()
    assert np.array_equal(load_dataset(f"{folder}@{bits}bit").pixels[:, 0], GREY)
    assert torch.equal(read_image(f"{colour}@{bits}bit", (3, 8, 10)), NCHW[0])
    assert load_dataset(f"{folder}@16bit").pixels.max() <= 2 ** (bits - 8)


def test_a_dark_image_among_bright_ones_is_only_dark(tmp_path):
    levels = np.concatenate([GREY[:1] // 32, GREY[1:]])
    folder = write_folder(tmp_path, PETS, at_depth(levels, 16))
    assert np.array_equal(load_dataset(folder).pixels[:, 0], levels)
    assert np.array_equal(load_dataset(folder, limit=1).pixels[:, 0], levels[:1])
    assert torch.equal(read_image(deep_png(at_depth(IMAGES[0], 16)), (3, 8, 10)), NCHW[0])
    with pytest.raises(DawaError, match="12 bits cannot hold"):
        load_dataset(f"{folder}@12bit")
    with pytest.raises(DawaError, match="with @12bit"):
        load_dataset(write_folder(tmp_path, PETS, at_depth(levels, 12)), limit=1)


def test_tiny_imagenets_validation_folder(tmp_path):
    val = tmp_path / "tiny/val"
    table = write_table(val, "", "{n}.png\t{name}\t0\t3\t20\t31").rename(
        val / "val_annotations.txt"
    )
    (val / "README.txt").write_text("0.png is a cat.")
    for source in (table, val, zipped(val)):
        assert_whole(source)
    write_folder(tmp_path / "tiny/train", images=OTHER)
    with pytest.raises(DawaError, match=r"holds splits.*tiny/val\."):
        load_dataset(tmp_path / "tiny")


def test_kaggles_imagenet_labels(tmp_path):
    table = write_table(
        tmp_path, "ImageId,PredictionString", "{n},{name} 1 2 20 30 {name} 3 4 5 6 "
    )
    table.write_text(table.read_text().replace("sea lion", "sea_lion"))
    with pytest.raises(DawaError, match="no column of true labels"):
        load_dataset(table)
    assert_whole(table.rename(tmp_path / "LOC_val_solution.csv"))


@pytest.mark.parametrize(
    ("name", "row"),
    [("test.txt", "images/{name}/{n}.png"), ("meta/test.txt", "{name}/{n}"), ("a.csv", "{n}.png,")],
)
def test_a_list_of_paths_takes_its_labels_from_the_folders(tmp_path, name, row):
    write_folder(tmp_path / "images", PETS)
    table = tmp_path / name
    table.parent.mkdir(exist_ok=True)
    rows = [row.format(n=n, name=NAMES[n]) for n in range(6)]
    table.write_text("\n".join(rows))
    assert_whole(table)
    table.write_text("\n".join(rows[:2]))
    with pytest.warns(DawaWarning, match="4 files are left out"):
        assert load_dataset(table, class_names=PETS[::-1]).labels.tolist() == [2, 2]
    table.write_text("\n".join([row.format(n=9, name="cat"), *rows]))
    with pytest.raises(DawaError, match="line 1: there is no image"):
        load_dataset(table)


def test_a_list_of_paths_without_class_folders_is_refused(tmp_path):
    with pytest.raises(DawaError, match="lists images without labels"):
        load_dataset(write_table(tmp_path, "file", "images/{n}.png"))


def png(image, **options):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def write_parquet(path, images=IMAGES, labels=LABELS, names=PETS, files=None, **columns):
    cells = [
        {"bytes": image if isinstance(image, bytes) else png(image), "path": files and files[n]}
        for n, image in enumerate(images)
    ]
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    table = pyarrow.table({"img": cells, "label": labels, **columns}, metadata=metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=max(4, len(cells) // 4))
    return path


def test_a_parquet_file(tmp_path):
    assert_whole(write_parquet(tmp_path / "plain.parquet", names=None))
    named = write_parquet(tmp_path / "named.parquet", labels=2 - LABELS, names=PETS[::-1])
    assert load_dataset(named, class_names=PETS).labels.tolist() == LABELS.tolist()
    assert_whole(write_parquet(tmp_path / "words.parquet", labels=NAMES, names=None))
    both = write_parquet(
        tmp_path / "both.parquet", [*OTHER, *IMAGES], [*LABELS] * 2, split=[*"aaaaaabbbbbb"]
    )
    assert_whole(f"{both}@b")


def test_a_folder_of_parquet_files(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", OTHER)
    first = write_parquet(tmp_path / "data/test-00000-of-00002.parquet", IMAGES[:5], LABELS[:5])
    write_parquet(tmp_path / "data/test-00001-of-00002.parquet", IMAGES[5:], LABELS[5:])
    with pytest.warns(DawaWarning, match="the test split is taken, which leaves out 1 Parquet"):
        assert_whole(tmp_path)
    assert torch.equal(load_dataset(f"{tmp_path}@train").images(), NCHW.flip(0))
    with pytest.warns(DawaWarning, match="only 1 of the split's 2 files are read"):
        assert len(load_dataset(first)) == 5
    write_parquet(tmp_path / "other/test-00000-of-00001.parquet")
    with pytest.raises(DawaError, match="holds several sets"):
        load_dataset(tmp_path)


def test_refused_parquet_files(tmp_path):
    path = tmp_path / "set.parquet"
    with pytest.raises(DawaError, match="every one is -1"):
        load_dataset(write_parquet(path, labels=[-1] * 6))
    with pytest.raises(DawaError, match=r"Row 1 of set\.parquet is not an image"):
        load_dataset(write_parquet(path, [IMAGES[0], b"broken"], [0, 1]))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DawaError, match="not a whole Parquet file"):
        load_dataset(path)
    image = {"bytes": None, "path": str(write_folder(tmp_path / "pets") / "dog/2.png")}
    pyarrow.parquet.write_table(pyarrow.table({"image": [image], "label": [0]}), path)
    with pytest.raises(DawaError, match="holds no image, at most the path of one"):
        load_dataset(path)


def test_robustbenchs_images_are_taken_in_its_order_and_as_it_reads_them(tmp_path):
    numbers = robustbench_numbers()
    assert len(set(numbers)) == 5000 and numbers[:2] == [15253, 20685]
    turned = Image.Exif()
    turned[274] = 6
    ordered = sorted({*numbers, 1, 2, 3})
    contents = [png(image, exif=turned) for image in IMAGES]
    path = write_parquet(
        tmp_path / "validation.parquet",
        [contents[number % 6] for number in ordered],
        [number % 1000 for number in ordered],
        [f"{name}, or so" for name in imagenet_names()],
        [f"ILSVRC2012_val_{number:08}_n0.JPEG" for number in ordered],
    )
    data = load_dataset(
        f"{path}@robustbench", class_names=imagenet_names(), shape=(3, 8, 10), limit=20
    )
    assert data.labels.tolist() == [number % 1000 for number in numbers[:20]]
    assert torch.equal(data.images(), NCHW[[number % 6 for number in numbers[:20]]])
    # RobustBench resizes and crops even a photo that happens to have the model's size.
    cropping = InputShape((3, 8, 10), Preprocessing(resize=16, interpolation="nearest"))
    cropped = load_dataset(f"{path}@robustbench", shape=cropping, limit=20)
    plain = load_dataset(f"{path}@robustbench", shape=(3, 8, 10), limit=20).pixels
    doubled = plain.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert torch.equal(cropped.pixels, doubled[..., 4:12, 5:15])
    with pytest.raises(DawaError, match="lacks 5,000 of RobustBench's 5,000"):
        load_dataset(f"{write_folder(tmp_path / 'pets')}@robustbench")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("t10k-images-idx3-ubyte.gz", "MNIST's IDX format"),
        ("cifar10-test.tfrecord-00000-of-00001", "a TFRecord file"),
        ("data-00000-of-00001.arrow", "an Arrow file"),
        ("test_32x32.mat", "a MATLAB file"),
        ("set.H5", "an HDF5 file"),
        ("labels.xlsx", "a spreadsheet"),
        ("set.tar.gz", "Unpack it first"),
        ("ILSVRC2012_validation_ground_truth.txt", "the challenge's own numbering"),
    ],
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, name, kind):
    (tmp_path / name).write_bytes(b"1\n2\n")
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(DawaError, match=kind):
            load_dataset(source)
