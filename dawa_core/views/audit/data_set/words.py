"""The words of a data set's audit, from its record."""

from typing import Any

from dawa_core.bench.comparison import SIGNIFICANCE
from dawa_core.core.findings import why_a_bound
from dawa_core.core.layout import REJECT, State
from dawa_core.core.threat import NORM_SYMBOLS, Threat
from dawa_core.support.text import counted, duration
from dawa_core.views.sentence import Sentence

Record = dict[str, Any]

_DESTINATIONS = 3
HOLDERS = {
    "network": "held by the network itself",
    "decision": "held by a detector or a vote that was attacked too",
    "unexplained": "unexplained",
}
_METHODS = {
    "standard": "",
    "thorough": ", followed by multi-target DAWA and AutoAttack on the folded logits",
}


def audits_in(record: Record) -> list[Record]:
    return [record, record["second"]] if record["second"] else [record]


def threat_of(audit: Record) -> Threat:
    return Threat(audit["norm"], audit["eps"])


def distance_text(audit: Record, distance: float) -> str:
    """To three digits: the most fragile images break at far less than 0.01/255."""
    return f"{distance * threat_of(audit).scale:.3g}" + ("/255" if audit["norm"] == "Linf" else "")


def verdict_of(audit: Record) -> Sentence:
    robust, standard, threat = audit["robust_accuracy"], audit["standard_attack"], threat_of(audit)
    headline = f"{audit['defense']} keeps at most {robust:.1%} at {_budget(threat)}."
    images = counted(audit["images"], "image")
    if not audit["finished"]:
        headline = f"So far, {headline}"
    if audit["images"] < audit["planned"]:
        images = f"{audit['images']:,} of the {counted(audit['planned'], 'image')}"
    said = [
        f"That is on {images} (95% interval {_interval(audit['interval'])}); "
        f"clean, it gets {audit['clean_accuracy']:.1%}."
    ]
    if audit["can_reject"]:
        said.append(f"It rejects {audit['clean_rejection_rate']:.1%} of the clean images.")
    if audit["black_box_bound"]:
        said.append(f"{_why_a_bound(audit)}, so this is a black-box bound, and may be loose.")
    gap = round(100 * (standard["robust_accuracy"] - robust), 1) if standard else 0
    if gap > 0:
        said.append(
            f"{standard['name']} would have claimed {standard['robust_accuracy']:.1%}, "
            f"{gap:.1f} points more."
        )
    if audit["published"]:
        said.append(published_figures(audit))
    if robust:
        said.append("The figure is no proof: a stronger attack may still break more.")
    tone = None if audit["black_box_bound"] else State.TRUE
    return Sentence(tone if robust else State.BROKEN, headline, " ".join(said))


def published_figures(audit: Record) -> str:
    published = audit["published"]
    return (
        f"{published['source']} publishes {published['robust_accuracy']:.2%} at "
        f"{_budget(threat_of(published))} and {published['clean_accuracy']:.2%} when clean, on "
        f"{published['images']}."
    )


def sink_evidence(standard: Record, robust: float) -> str:
    left = standard["robust_accuracy"]
    return (
        f"{standard['name']} left {left:.1%} of the images standing, and "
        f"{standard['in_sink'] / left:.0%} of those were in the sink. The audit left {robust:.1%}."
    )


def comparison_of(record: Record) -> Sentence:
    comparison, (first, second) = record["comparison"], audits_in(record)
    ahead, behind = (len(comparison[key]) for key in ("only_first", "only_second"))
    detail = (
        f"Of the same {counted(record['images'], 'image')}, {first['defense']} alone holds "
        f"{ahead:,} and {second['defense']} alone holds {behind:,} "
        f"({_p(comparison['p_value'])} by McNemar's exact test)."
    )
    if first["black_box_bound"] or second["black_box_bound"]:
        headline = "These figures cannot rank the two: a black-box bound may be loose."
    elif comparison["p_value"] >= SIGNIFICANCE:
        headline = "These images do not show that either defense is the more robust."
    else:
        leader = first if ahead > behind else second
        points = 100 * abs(comparison["difference"])
        headline = f"{leader['defense']} is the more robust, by {points:.1f} points."
    return Sentence(None, headline, detail)


def paragraph(record: Record) -> str:
    """For a paper."""
    audits, provenance = audits_in(record), record["provenance"]
    data = f" of {record['data']}" if record["data"] else ""
    method = (
        "The audit inspects the model for obfuscated gradients, adapts to what it finds, and "
        "attacks the margin between each image's safe outputs and its likeliest wrong ones"
    )
    said = [
        f"We evaluated {' and '.join(audit['defense'] for audit in audits)} on "
        f"{counted(record['images'], 'image')}{data} under {NORM_SYMBOLS[record['norm']]} "
        f"perturbations with ε = {threat_of(record).format(record['eps'])}, using the "
        f"{provenance['level']} audit of DAWA Lab {provenance['versions']['dawa-lab']} "
        f"(seed {provenance['seed']}).",
        f"{method}{_METHODS[provenance['level']]}.",
        "Every adversarial example was checked against the budget and on the unmodified model.",
        *(sentence for audit in audits for sentence in _results(audit)),
    ]
    if record["comparison"]:
        said.append(comparison_of(record).detail)
    return " ".join([*said, "Robust accuracy under an attack is an upper bound, not a guarantee."])


def _results(audit: Record) -> list[str]:
    said = [
        f"{audit['defense']} has a clean accuracy of {audit['clean_accuracy']:.1%} (95% Wilson "
        f"interval {_interval(audit['clean_interval'])}) and a robust accuracy of "
        f"{audit['robust_accuracy']:.1%} ({_interval(audit['interval'])})."
    ]
    if audit["can_reject"]:
        said.append(
            f"It rejects {audit['clean_rejection_rate']:.1%} of the clean images, which count as "
            "errors; an attacked image that it rejects counts as defended."
        )
    if standard := audit["standard_attack"]:
        said.append(f"{standard['name']} alone leaves {standard['robust_accuracy']:.1%}.")
    if is_randomized(audit):
        said.append("The model is randomized, and accuracies are means over fresh draws.")
    if audit["black_box_bound"]:
        said.append(f"{_why_a_bound(audit)}, so the figure is only a black-box bound.")
    if findings := audit["findings"]:
        titles = "; ".join(f["title"][0].lower() + f["title"][1:] for f in findings)
        said.append(f"The audit flagged the following, and adapted where it could: {titles}.")
    return said


def _why_a_bound(audit: Record) -> str:
    return why_a_bound([finding["code"] for finding in audit["findings"]])


def is_randomized(audit: Record) -> bool:
    return any(finding["code"] == "randomized" for finding in audit["findings"])


def curve_note(record: Record) -> str:
    said = ["Each image counts until the smallest ε that was found to break it."]
    for audit in audits_in(record):
        if median := audit["curve"]["median_eps"]:
            whose = f"that {audit['defense']} gets right" if record["second"] else "that are right"
            said.append(f"Half of those {whose} break by {distance_text(audit, median)}.")
    return " ".join(said)


def loss_of(audit: Record, row: int) -> str:
    """How an image that is not robust was lost."""
    images = audit["per_image"]
    if images["clean_accuracy"][row] <= 0.5:
        return "fails clean"
    answer = images["prediction"][row]
    is_wrong = answer not in (REJECT, images["label"][row])
    return f"→ {images['class_names'][answer]}" if is_wrong else "not steady"


def destinations(of_class: Record) -> str:
    counts = [(other["name"], other["images"]) for other in of_class["went_to"]]
    if len(counts) > _DESTINATIONS:
        rest = sum(images for _, images in counts[_DESTINATIONS - 1 :])
        counts[_DESTINATIONS - 1 :] = [("others", rest)]
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{images:,}" for name, images in counts)


def facts_of(record: Record) -> dict[str, str]:
    facts, provenance = {}, record["provenance"]
    for audit, whose in zip(audits_in(record), ("", ", second"), strict=False):
        own = audit["provenance"]
        facts[f"Defense{whose}"] = f"{audit['defense']}, with outputs {own['outputs']}"
        facts[f"Weights{whose}"] = f"SHA-256 {own['weight_hash']}"
    return facts | {
        "Images and labels": f"SHA-256 {provenance['images_hash']}",
        "Budget": str(threat_of(record)),
        "Seed": str(provenance["seed"]),
        "Device": provenance["device"],
        "Versions": ", ".join(map(" ".join, provenance["versions"].items())),
    }


def stage_rows(audit: Record) -> list[list[str]]:
    counts = ("attacked", "broken", "gradients", "queries")
    return [
        ["Stage", *map(str.capitalize, counts), "Time"],
        *(
            [stage["name"], *(f"{stage[count]:,}" for count in counts), duration(stage["seconds"])]
            for stage in audit["stages"]
        ),
    ]


def _budget(threat: Threat) -> str:
    return f"{NORM_SYMBOLS[threat.norm]} ε = {threat.format(threat.eps)}"


def _interval(bounds: list[float]) -> str:
    return f"{bounds[0]:.1%} to {bounds[1]:.1%}"


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"
