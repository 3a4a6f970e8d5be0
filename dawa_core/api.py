"""The whole documented API. Each name is used as `dawa_core.NAME`."""

from dawa_core.attacks.rays import run_rays
from dawa_core.attacks.registry import register_attack
from dawa_core.attacks.results import AttackResult
from dawa_core.attacks.run import run_attack
from dawa_core.attacks.steps import Step
from dawa_core.attacks.trace import Trace, record_attack, trace_attack
from dawa_core.audit.run import AuditReport
from dawa_core.audit.see_through import see_through
from dawa_core.audit.single import ImageAudit, audit_image
from dawa_core.audit.smallest_eps import Curve, find_smallest_eps
from dawa_core.core.defense import Defense
from dawa_core.core.findings import Finding
from dawa_core.core.goal import Goal
from dawa_core.core.layout import Layout, State
from dawa_core.core.preprocessing import InputShape, Preprocessing
from dawa_core.core.referee import verify
from dawa_core.core.verdict import Verdict
from dawa_core.data.datasets import load_dataset
from dawa_core.data.images import read_image
from dawa_core.data.labels import find_label
from dawa_core.models.disguises import disguise
from dawa_core.models.frameworks.adapters import from_jax, from_tensorflow
from dawa_core.models.loading import inspect_checkpoint, load_defense, save_defense
from dawa_core.models.outputs.detector import add_detector
from dawa_core.models.outputs.inference import OutputsProposal, infer_outputs
from dawa_core.reports import SavableReport, run_audit
from dawa_core.support.errors import DawaError, DawaWarning
from dawa_core.version import __version__


def _html_of(shown: object) -> str | None:
    """Jupyter and its like call this. With None, they print the `repr` instead."""
    from dawa_core.export.notebook import html_of  # Slow to import, and only a notebook needs it.

    return html_of(shown)


for _shown in (AttackResult, Curve, ImageAudit, Trace):
    _shown._repr_html_ = _html_of  # type: ignore[union-attr]

__all__ = [
    "AttackResult",
    "AuditReport",
    "Curve",
    "DawaError",
    "DawaWarning",
    "Defense",
    "Finding",
    "Goal",
    "InputShape",
    "Layout",
    "OutputsProposal",
    "Preprocessing",
    "SavableReport",
    "State",
    "Step",
    "Trace",
    "Verdict",
    "__version__",
    "add_detector",
    "audit_image",
    "disguise",
    "find_label",
    "find_smallest_eps",
    "from_jax",
    "from_tensorflow",
    "infer_outputs",
    "inspect_checkpoint",
    "load_dataset",
    "load_defense",
    "read_image",
    "record_attack",
    "register_attack",
    "run_attack",
    "run_audit",
    "run_rays",
    "save_defense",
    "see_through",
    "trace_attack",
    "verify",
]
