"""Reading run folders of format versions 1 and 2, in which each chunk was a run of its own."""

import json
from dataclasses import replace
from typing import Any

import torch

from dawa_core.attacks.outcomes import Outcomes, StageRecord
from dawa_core.bench.arrays import Arrays
from dawa_core.bench.plan import Cell, Plan
from dawa_core.core.findings import TITLES, Finding, findings_on_the_whole
from dawa_core.core.layout import Layout
from dawa_core.support.text import counted

_MAY_BOUND = (
    "black-box-stronger",
    "misleading-gradient",
    "zero-gradient",
    "inference-optimization",
)
_FULL = ("standard_accuracy", "standard_state", "smallest_eps", "smallest_prediction")


def upgraded_plan(stored: dict[str, Any], version: int) -> dict[str, Any]:
    for defense in stored["entrants"] if version == 1 else ():
        layout = Layout.with_dummies if defense["dummy_classes"] else Layout.plain
        defense["outputs"] = str(layout(len(defense["class_names"])))
    return {"build": None, "losses": {}, **stored}


def upgraded_outcomes(chunks: list[Arrays], plan: Plan, cell: Cell) -> Outcomes:
    """From a cell's first chunks, or from all of it as one. What they lack stays unknown."""
    planned, start = plan.planned(cell), 0
    outcomes = Outcomes.pending(len(planned.images))
    for arrays in chunks:
        rows = slice(start, start := start + len(arrays["accuracy"]))
        outcomes.verdict.clean_rejection[rows] = 0  # Version 1 had no rejections.
        for name, values in arrays.items():
            if name in _FULL or name == "self_reported_robust":
                new = torch.from_numpy(values).new_zeros(len(outcomes))
                outcomes.details.setdefault(name, new)[rows] = torch.from_numpy(values)
            elif name != "seconds" and name in vars(outcomes.verdict) | vars(outcomes):
                column = getattr(outcomes.verdict, name, getattr(outcomes, name, None))
                if isinstance(column, torch.Tensor):
                    column[rows] = torch.from_numpy(values).to(column)
        outcomes.seconds += float(arrays["seconds"].sum())
        outcomes.add_stages([StageRecord(**json.loads(text)) for text in arrays.get("stages", ())])
    for name in set(_FULL) & set(outcomes.details):
        setattr(outcomes, name, outcomes.details.pop(name))

    notes = dict.fromkeys(note for arrays in chunks for note in arrays["notes"].tolist())
    outcomes.warnings = [note for note in notes if note.partition(":")[0] not in TITLES]
    findings = [finding for arrays in chunks for finding in _findings(arrays)]
    if plan.chunk and start > plan.chunk:
        scope = f"In one chunk of up to {counted(plan.chunk, 'image')}: "
        findings = [replace(f, evidence=f.evidence and scope + f.evidence) for f in findings]
    # The first chunk's evidence, unless a later one made the figure a bound.
    outcomes.note(*reversed(findings), *(each for each in findings if each.is_bound))
    if cell.attack == "audit":
        # One chunk's accuracy says nothing of a set that is sorted by class.
        outcomes.findings = [f for f in outcomes.findings if f.code != "low-clean-accuracy"]
        outcomes.note(*findings_on_the_whole(outcomes.verdict[:start], len(planned.class_names)))
    return outcomes


def _findings(arrays: Arrays) -> list[Finding]:
    if "findings" in arrays:
        findings = [Finding(**json.loads(text)) for text in arrays["findings"]]
        is_bound = bool(arrays["black_box_bound"].any())
    else:  # Version 1 stored only their titles.
        codes = [code for note in arrays["notes"] if (code := note.partition(":")[0]) in TITLES]
        findings = [Finding(code, "", "") for code in codes]
        is_bound = "zero-gradient" in codes and not arrays["gradients"].any()
    return [replace(each, is_bound=is_bound and each.code in _MAY_BOUND) for each in findings]
