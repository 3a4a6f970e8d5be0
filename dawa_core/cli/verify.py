"""dawa verify"""

from typing import Annotated, Any

from typer import Exit, Option

from dawa_core.cli import common
from dawa_core.core import referee
from dawa_core.core.tensors import mean_of
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.data.pairs import load_pairs
from dawa_core.views.budget.words import check_rows, check_verdict, has_no_verdict


@common.with_model_options
def verify(
    source: common.DefenseName,
    data: common.Data,
    adversarial: Annotated[
        str,
        Option(help=".npz, .npy or .pth in the same order, or a folder with the same names."),
    ],
    eps: common.Eps = None,
    norm: common.Norm = "Linf",
    limit: common.Limit = None,
    seed: int = 0,
    as_json: common.AsJson = False,
    disguise: common.Disguise = None,
    device: common.Device = None,
    *,
    given: common.Given,
) -> None:
    """Referee anybody's adversarial images. Exits with 1 if one is over budget."""
    threat = Threat.of(eps, norm)
    defense, _ = common.open_and_tell(source, device, data, given, disguise)
    originals, attacked = load_pairs(
        data,
        adversarial,
        class_names=defense.class_names,
        shape=defense.input_shape,
        limit=limit,
        threat=threat,
    )
    images, labels = originals.images(), originals.labels
    verdict = referee.verify(defense, images, labels, attacked, threat.eps, threat.norm, seed)
    over_budget = int((~verdict.in_budget).sum())
    if as_json:
        per_image = ("linf", "distance", "in_budget")
        excess = (verdict.distance - threat.eps).clamp(min=0) * ~verdict.in_budget
        common.print_json(
            {
                "format_version": 1,
                "defense": defense.name,
                **vars(threat),
                "images": len(originals),
                "over_budget": over_budget,
                "clean_accuracy": verdict.clean_accuracy.double().mean().item(),
                **_outcomes(verdict),
                **{name: getattr(verdict, name).tolist() for name in per_image},
                "excess": excess.tolist(),
            }
        )
    else:
        common.print_table(check_rows(verdict, labels, defense.class_names, threat), 2)
        print(check_verdict(verdict, threat).plain)
    raise Exit(1 if over_budget else 0)


def _outcomes(verdict: Verdict) -> dict[str, Any]:
    """As in the table, a pair with NaN or infinity has none, and counts in neither accuracy."""
    judged = ~has_no_verdict(verdict)
    outcomes: dict[str, Any] = {
        "claimed_accuracy": mean_of(~verdict.claimed[judged]),
        "robust_accuracy": mean_of(verdict.accuracy[judged]),
    }
    for name in ("claimed", "broken", "robust"):
        column = zip(getattr(verdict, name).tolist(), judged.tolist(), strict=True)
        outcomes[name] = [value if is_judged else None for value, is_judged in column]
    return outcomes
