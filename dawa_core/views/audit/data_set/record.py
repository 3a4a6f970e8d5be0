"""A data set's audit as plain data: audit.json, from which every word and figure is made."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dawa_core.audit.rivals import STANDARD_TITLE
from dawa_core.bench import curves
from dawa_core.bench.comparison import Comparison
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan
from dawa_core.bench.scores import Score, Share, part_in_sink
from dawa_core.core.layout import State
from dawa_core.support.text import finite_json
from dawa_core.views.audit.data_set.words import Record, paragraph, sink_evidence, verdict_of

KIND, FORMAT_VERSION = "data set", 1
_FRAGILE = 12


def read_record(folder: RunFolder, command: str) -> Record | None:
    """Of as many images as the run has reached. None before its first chunk."""
    plan = folder.plan()
    finished, scores = folder.outcomes(plan), []
    for number in range(len(plan.cells)):
        outcomes = finished[number] if number in finished else folder.so_far(plan, number)
        if outcomes is not None:
            scores.append(Score.of(plan, number, outcomes))
    unfinished = [cell for number, cell in enumerate(plan.cells) if number not in finished]
    return make_record(plan, scores, command, unfinished) if scores else None


def make_record(
    plan: Plan, scores: Sequence[Score], command: str, unfinished: Collection[object] = ()
) -> Record:
    """The first defense's audit is the record's top level, and a second's is under `second`."""
    scores = [_reached(score) for score in scores]
    budgets = curves.budgets_to_show(scores) if all(map(curves.has_curve, scores)) else []
    first, *others = (
        finite_json(_audit(plan, score, budgets, finished=score.cell not in unfinished))
        for score in scores
    )
    record = {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        **first,
        "finished": not unfinished,
        "second": others[0] if others else None,
        "comparison": _comparison(*scores) if others and not unfinished else None,
        "command": command,
    }
    return record | {"paragraph": None if unfinished else paragraph(record)}


def _reached(score: Score) -> Score:
    """Only the images that the referee has seen. Until that is all of them, it has no curve."""
    rows = (~score.outcomes.verdict.is_pending).nonzero()[:, 0]
    if len(rows) == len(score.outcomes):
        return score
    planned = replace(
        score.planned,
        images=[score.planned.images[row] for row in rows.tolist()],
        labels=[score.planned.labels[row] for row in rows.tolist()],
    )
    outcomes = replace(score.outcomes.take(rows), smallest_eps=None)
    return replace(score, planned=planned, outcomes=outcomes)


def _audit(plan: Plan, score: Score, budgets: list[float], finished: bool) -> Record:
    planned, verdict = plan.planned(score.cell), score.outcomes.verdict
    labels, standard = np.array(score.planned.labels), _standard_attack(score)
    audit = {
        "finished": finished,
        "defense": planned.name,
        "data": planned.data,
        "images": len(score.outcomes),
        "planned": len(planned.images),
        **vars(score.cell.threat),
        **_share("clean_accuracy", "clean_interval", verdict.clean_accuracy),
        **_share("robust_accuracy", "interval", verdict.accuracy),
        "can_reject": bool(planned.layout.rejects),
        **_share("clean_rejection_rate", "clean_rejection_interval", verdict.clean_rejection),
        "black_box_bound": score.black_box_bound,
        "survivors": score.outcomes.survivors,
        "findings": _findings(score, standard),
        "standard_attack": standard,
        "published": asdict(planned.published) if planned.published else None,
        "stages": [asdict(stage) for stage in score.outcomes.stages],
        "curve": _curve(score, budgets) if budgets else None,
        "classes": [_class(score, label, labels == label) for label in np.unique(labels).tolist()],
        "fragile": _fragile(score) if budgets else [],
        "per_image": _per_image(score),
        "provenance": {
            "weight_hash": planned.weight_hash,
            "fingerprint": planned.fingerprint,
            "images_hash": planned.images_hash,
            "outputs": planned.outputs,
            **{name: getattr(plan, name) for name in ("seed", "level", "chunk", "build")},
            **{name: plan.provenance[name] for name in ("device", "versions")},
        },
    }
    return audit | {"summary": verdict_of(audit).plain}


def _share(name: str, interval: str, per_image: Tensor) -> Record:
    share = Share.of(per_image)
    return {name: share.value, interval: [share.low, share.high]}


def _standard_attack(score: Score) -> Record | None:
    accuracy, state = score.outcomes.standard_accuracy, score.outcomes.standard_state
    if accuracy is None or state is None:
        return None
    return {
        "name": STANDARD_TITLE,
        **_share("robust_accuracy", "interval", accuracy),
        "in_sink": part_in_sink(accuracy, state),
    }


def _findings(score: Score, standard: Record | None) -> list[Record]:
    """The standard attack has measured the sink on all the images, and not only on a sample."""
    findings = {finding.code: finding.as_json() for finding in score.findings}
    sank = standard and standard["in_sink"] and "zero-gradient" not in findings
    if standard and sank and "dummy-sink" in findings:
        findings["dummy-sink"]["evidence"] = sink_evidence(standard, score.robust.value)
    return list(findings.values())


def _curve(score: Score, budgets: list[float]) -> Record:
    return {
        "eps": budgets,
        "accuracy": [curves.accuracy_at(score, eps) for eps in budgets],
        "median_eps": curves.median_distance(score),
    }


def _class(score: Score, label: int, rows: np.ndarray) -> Record:
    names, verdict = score.planned.class_names, score.outcomes.verdict[torch.from_numpy(rows)]
    broken = verdict.clean_correct & (verdict.state == State.BROKEN)
    went_to = Counter(verdict.prediction[broken].tolist()).most_common()
    return {
        "name": names[label],
        "images": int(rows.sum()),
        "clean_accuracy": Share.of(verdict.clean_accuracy).value,
        **_share("robust_accuracy", "interval", verdict.accuracy),
        "went_to": [{"name": names[other], "images": count} for other, count in went_to],
    }


def _fragile(score: Score) -> list[Record]:
    distances, names = curves.breaking_distances(score), score.planned.class_names
    assert score.outcomes.smallest_prediction is not None
    predictions = score.outcomes.smallest_prediction.numpy()
    distances[predictions < 0] = np.nan  # Lost to NaN, and not to a wrong class.
    rows = np.argsort(distances, kind="stable")[:_FRAGILE].tolist()
    return [
        {
            "image": row,
            "label": names[score.planned.labels[row]],
            "prediction": names[predictions[row]],
            "smallest_eps": float(distances[row]),
        }
        for row in rows
        if np.isfinite(distances[row])
    ]


def _per_image(score: Score) -> dict[str, list[Any]]:
    planned, verdict = score.planned, score.outcomes.verdict
    names = ("clean_accuracy", "accuracy", "robust", "prediction")
    columns = {name: getattr(verdict, name).tolist() for name in names}
    if score.outcomes.smallest_eps is not None:
        columns["smallest_eps"] = score.outcomes.smallest_eps.tolist()
    return {
        "class_names": planned.class_names,
        "pixel_hash": planned.images,
        "label": planned.labels,
        **columns,
    }


def _comparison(first: Score, second: Score) -> Record:
    comparison = Comparison.of(first.outcomes.robust.numpy(), second.outcomes.robust.numpy())
    return {
        "difference": round(first.robust.value - second.robust.value, 6),
        "test": "McNemar's exact test, two-sided",
        "p_value": comparison.p_value,
        **asdict(comparison),
    }
