"""Outcomes as the arrays that a run folder stores. docs/formats.md lists them."""

import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dawa_core.attacks.outcomes import Leads, Outcomes, StageRecord, no_pixels
from dawa_core.core.findings import Finding
from dawa_core.core.verdict import Verdict
from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically

Arrays = dict[str, np.ndarray]


def to_arrays(outcomes: Outcomes, with_images: bool = False) -> Arrays:
    columns = vars(outcomes.verdict) | outcomes.details
    columns |= {name: each for name, each in vars(outcomes).items() if isinstance(each, Tensor)}
    if not with_images:
        del columns["adversarial"]
    if outcomes.leads:
        columns |= {f"lead_{name}": each for name, each in outcomes.leads._asdict().items()}
    return {name: column.cpu().numpy() for name, column in columns.items()} | {
        "seconds": np.array([outcomes.seconds]),
        "black_box_bound": np.array([outcomes.black_box_bound]),
        "findings": _as_json(outcomes.findings),
        "stages": _as_json(outcomes.stages),
        "notes": np.array(outcomes.warnings, dtype=str),
    }


def from_arrays(arrays: Arrays) -> Outcomes:
    columns = {k: torch.from_numpy(v) for k, v in arrays.items() if v.dtype.kind != "U"}
    count, seconds = len(columns["accuracy"]), float(columns.pop("seconds").sum())
    del columns["black_box_bound"]  # The findings say so too.
    leads = [columns.pop(name) for name in list(columns) if name.startswith("lead_")]
    if any(len(column) != count for column in columns.values()):
        raise ValueError("The columns differ in length.")
    verdict = Verdict(*(columns.pop(each.name) for each in fields(Verdict)))
    own = {each.name: columns.pop(each.name) for each in fields(Outcomes) if each.name in columns}
    found: dict[str, Any] = {"adversarial": no_pixels(count), **own}
    return Outcomes(
        **found,
        verdict=verdict,
        details=columns,
        leads=Leads(*leads) if leads else None,
        findings=[Finding(**json.loads(text)) for text in arrays["findings"]],
        stages=[StageRecord(**json.loads(text)) for text in arrays["stages"]],
        warnings=arrays["notes"].tolist(),
        seconds=seconds,
    )


def write_arrays(path: Path, arrays: Mapping[str, Any], compress: bool = False) -> None:
    buffer = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


def read_arrays(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as stored:
            return dict(stored)
    except Exception as error:  # Zip, zlib and NumPy each have several ways to say so.
        raise DawaError(f"{path} is damaged. Delete it and resume the run.") from error


def _as_json(records: Iterable[Any]) -> np.ndarray:
    return np.array([json.dumps(asdict(record)) for record in records], dtype=str)
