"""What the audit says of a model that it opened."""

from dawa_core.audit.opening.marks import Passage
from dawa_core.audit.opening.race import Opening
from dawa_core.audit.opening.view import Merge
from dawa_core.core.findings import Finding

_MERGES = {
    Merge.MEAN: "the mean logits",
    Merge.LAST: "the last call",
    Merge.SIDE_BY_SIDE: "each head",
}


def opening_finding(opening: Opening, no_gradient: str | None) -> Finding:
    """`no_gradient` says in what way the model's own gradient is missing, if it is."""
    anatomy, view = opening.anatomy, opening.view
    assert anatomy and view
    reworked = bool(anatomy.after) or anatomy.cores > 1 or anatomy.core_outputs != anatomy.outputs
    parts = [
        f"the {part}-processing" + (f" ({', '.join(steps)})" if steps else "")
        for part, steps, suspect in [
            ("pre", anatomy.before, bool(anatomy.before)),
            ("post", anatomy.after, opening.changes_scores and reworked),
        ]
        if suspect
    ]
    place = " and ".join(parts) or "the backward pass, or between the network's layers"
    calls = f", which sees each image {anatomy.calls} times" if anatomy.calls > 1 else ""
    several = anatomy.cores > 1 or anatomy.calls > 1
    way = "."
    if view.passage is Passage.SOFT:
        way = ", with a slope for each comparison."
    elif view.passage is not Passage.FOLLOW or (no_gradient and anatomy.before):
        way = ", straight through the pre-processing (BPDA)."
    action = (
        f"Found {anatomy.core_in_words} inside{calls}, and followed the gradient of "
        + (_MERGES[view.merge] if several else "its logits")
        + way
        + " Only the model's real answer counted as a break."
    )
    if view.layout.width > view.outer.width:
        action += f" It gave each of the {view.layout.width} outputs inside runs of its own."
    if no_gradient:
        return Finding("zero-gradient", f"{no_gradient} The cause is in {place}.", action)
    if opening.misleads:
        evidence = (
            f"Along the model's own gradient, labels hold {opening.detour:.1f} times as far as "
            f"along that of the network inside. The cause is in {place}."
        )
        return Finding("misleading-gradient", evidence, action)
    evidence = f"The network inside is seen only through {place}."
    if anatomy.core_outputs != anatomy.outputs:
        evidence += f" It has {anatomy.core_outputs} outputs, and the model {anatomy.outputs}."
    return Finding("post-processing", evidence, action)
