"""Formats in which data sets come, and which are known but not read."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from dawa_core.support.errors import DawaError

_AS_ARRAYS = "Save its images with numpy.savez(file, images=..., labels=...)"
_AS_TABLE = "Give a CSV with each image's file name and label"
_AS_IMAGES = "Save its pictures as PNG files, in one folder for each class"
_OF_IMAGES = (
    (r".*-idx[13]-ubyte(\.gz)?|.*\.idx[13]-ubyte", "in MNIST's IDX format", _AS_ARRAYS),
    (r".*\.(dcm|dicom)", "a DICOM file", _AS_IMAGES),
    (r".*\.nii(\.gz)?", "a NIfTI file", _AS_IMAGES),
    (r".*\.(tar|gz|tgz|bz2|xz|zst|7z|rar)", "an archive other than a zip", "Unpack it first"),
    (r".*\.tfrecords?(-[0-9]+-of-[0-9]+)?|\w+-[0-9]{5}-of-[0-9]{5}", "a TFRecord file", _AS_ARRAYS),
    (r".*\.(arrow|feather)", "an Arrow file", "Save the set with to_parquet, and give that file"),
    (r".*\.(h5|hdf5?)", "an HDF5 file", _AS_ARRAYS),
    (r".*\.mat", "a MATLAB file", _AS_ARRAYS),
    (r".*\.l?mdb", "an LMDB database", _AS_ARRAYS),
    (r".*\.rec", "a RecordIO file", _AS_ARRAYS),
    (r".*\.beton", "an FFCV file", _AS_ARRAYS),
    (r".*\.safetensors", "a safetensors file", _AS_ARRAYS),
)
_OF_LABELS = (
    (r".*\.(xlsx?|ods)", "a spreadsheet", "Save it as CSV UTF-8"),
    (r".*\.jsonl?", "a file of JSON annotations", _AS_TABLE),
    (r".*\.xml", "a file of XML annotations", _AS_TABLE),
    (
        r"ilsvrc2012_validation_ground_truth\.txt",
        "ImageNet's list of labels in the challenge's own numbering",
        "Give class folders, or Kaggle's LOC_val_solution.csv",
    ),
)


def refuse_unread_formats(files: Iterable[str], has_images: bool = False) -> None:
    """Names the first such format among the files. Beside images, only one of labels."""
    names = [PurePosixPath(file).name for file in files]
    for pattern, kind, remedy in _OF_LABELS if has_images else _OF_IMAGES + _OF_LABELS:
        for name in names:
            if re.fullmatch(pattern, name, re.IGNORECASE):
                raise DawaError(f"{name} is {kind}, which is not read. {remedy}.")
