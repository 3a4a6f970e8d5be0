"""The files of a single-image audit: JSON, one offline HTML page, and the adversarial PNG."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from dawa_core.attacks.registry import ATTACKS
from dawa_core.audit.single import ImageAudit
from dawa_core.core.threat import Threat
from dawa_core.data.images import encode_png
from dawa_core.models.checkpoints.options import flag
from dawa_core.support.text import finite_json
from dawa_core.views.audit.words import (
    attack_rows,
    diagram,
    pictures,
    remarks,
    verdict_of,
    vocabulary,
)
from dawa_core.views.templating import render

FORMAT_VERSION = 1

Options = Mapping[str, str | None]
"""Of the command, beyond those that the audit itself knows."""


def eps_argument(threat: Threat) -> str:
    """Text that reads back as exactly this ε."""
    short = threat.format(threat.eps)
    return short if Threat.of(short, threat.norm) == threat else repr(threat.eps)


def command_for(audit: ImageAudit, image_name: str, overrides: Options) -> str:
    provenance, settings = audit.report.provenance, audit.report.provenance.settings
    options = {
        "defense": provenance.defense,
        "label": audit.class_names[audit.label] if audit.label_given else None,
        "eps": eps_argument(audit.threat),
        **{name: settings[name] for name in ("norm", "seed", "level")},
        **overrides,
    }
    words = [f"{flag(name)}={value}" for name, value in options.items() if value is not None]
    image = f"./{image_name}" if image_name.startswith("-") else image_name
    if audit.smallest_eps:
        words.append("--full")
    return shlex.join(["dawa", "audit", image, *words])


def audit_json(audit: ImageAudit, image_name: str, overrides: Options) -> dict[str, Any]:
    verdict, name = audit.worst.verdict, vocabulary(audit).name
    rows = [
        vars(row)
        | {
            "state": None if row.state is None else row.state.name.lower(),
            "prediction": None if row.state is None else name(row.prediction),
        }
        for row in audit.rows
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "image": image_name,
        "label": name(audit.label),
        "label_given": audit.label_given,
        "clean_prediction": name(int(verdict.clean_prediction)),
        "prediction": name(int(verdict.prediction)),
        "robust": audit.robust,
        "misclassified": audit.misclassified,
        "accuracy": float(verdict.accuracy),
        **vars(audit.threat),
        "linf": float(verdict.linf),
        "distance": float(verdict.distance),
        "margin": float(verdict.margin),
        "smallest_eps": audit.smallest_eps,
        "black_box_bound": audit.report.black_box_bound,
        "survivors": audit.worst.survivors,
        "png": audit.exported is not None,
        "summary": " ".join([verdict_of(audit).plain, *remarks(audit)]),
        "findings": [f.as_json() for f in audit.report.findings],
        "attacks": rows,
        "not_run": list(audit.pending),
        "stages": [vars(stage) for stage in audit.report.stages],
        "command": command_for(audit, image_name, overrides),
        "provenance": asdict(audit.report.provenance),
    }
    return finite_json(content)


def audit_values(audit: ImageAudit) -> dict[str, Any]:
    """What the audit template shows, on the page and in the report."""
    return {
        "audit": audit,
        "sentence": verdict_of(audit),
        "remarks": remarks(audit),
        "rows": attack_rows(audit),
        "pending": [ATTACKS[name].title for name in audit.pending if name in ATTACKS],
        "pictures": pictures(audit),
        "diagram": diagram(anatomy) if (anatomy := audit.report.anatomy) else None,
    }


def audit_files(audit: ImageAudit, image_name: str, overrides: Options) -> dict[str, bytes]:
    record = audit_json(audit, image_name, overrides)
    files = {
        "report.html": render("report.html", record=record, **audit_values(audit)).encode(),
        "audit.json": json.dumps(record, indent=2).encode(),
    }
    if audit.exported is not None:
        files["adversarial.png"] = encode_png(audit.exported)
    return files
