"""The audit behind every disguise, beside an adaptive attack written for each, and AutoAttack.

Each finished measurement is added to --out at once, and the same command resumes. Costs are in
passes, so a busy machine is fine. In the tables, accuracy is in % at L∞ 8/255:

- By hand is DAWA^mt with 20 steps a run, along the gradient that adaptive.py has for the disguise.
- Passes are the images that the audit put through the model, against the undisguised model. The
  model's own repeats, and the draws of a randomized one, count once.
- AutoAttack is the standard version on folded logits, or rand on a randomized model.
- Behind a wall, the model runs in another process, which gives only its scores and their gradient.
  ≤ marks a bound. Its transfer attack starts from the very network that is hidden here.
"""

import itertools
import json
import statistics
from pathlib import Path

import torch
from adaptive import guide_for
from shared import parser, report, test_images
from torch import nn
from wall import behind_a_wall, disguised

import dawa_core as dawa
from dawa_core.backends.wrappers import EOT_DRAWS
from dawa_core.models.disguises import DISGUISES

DEFENSES = ["cifar10/undefended", "cifar10/pgd-at", "cifar10/pgd-at+ducat"]
PLAIN = "none"


class Counted(nn.Module):
    """Counts the images that reach the model, or any private copy of it."""

    passes = 0

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        Counted.passes += len(images)
        return self.module(images)


def like(defense, module, **options):
    return dawa.Defense(module, class_names=defense.class_names, outputs=defense.layout, **options)


def audit(defense, images, labels):
    Counted.passes = 0
    found = dawa.run_audit(like(defense, Counted(defense.module)), images, labels)
    codes = [finding.code for finding in found.findings]
    return {
        "accuracy": found.robust_accuracy,
        "each_image": found.accuracy.tolist(),
        "findings": codes,
        "bound": found.black_box_bound,
        "passes": Counted.passes / (EOT_DRAWS if "randomized" in codes else 1),
    }


def measure(kind, name, trick, images, labels):
    defense = disguised(name, trick)
    if kind == "audit":
        return audit(defense, images, labels)
    if kind == "wall":
        return audit(like(defense, behind_a_wall(name, trick)), images, labels)
    if kind == "by-hand":
        helped = like(defense, defense.module, smooth=guide_for(trick, dawa.load_defense(name)))
        result = dawa.run_attack(helped, images, labels, "dawa-mt", steps=20)
        return {"accuracy": result.robust_accuracy}
    version = "rand" if defense.is_randomized(images) else "standard"
    try:
        result = dawa.run_attack(defense, images, labels, "autoattack-folded", version=version)
    except dawa.DawaError:  # It needs a gradient.
        return {"accuracy": None}
    return {"accuracy": result.robust_accuracy}


def print_table(name, done, images, few):
    def find(kind, trick, count):
        key = {"kind": kind, "defense": name, "trick": trick, "images": count}
        return next((each for each in done if key.items() <= each.items()), None)

    def figure(found):
        if not found or found["accuracy"] is None:
            return "cannot run" if found else ""
        return "≤ " * found.get("bound", False) + f"{100 * found['accuracy']:.1f}"

    on_few = [f"{title} ({few})" for title in ("Audit", "AutoAttack", "Behind a wall")]
    rows = [["Disguise", "Audit", "By hand", "Passes", "Findings", *on_few]]
    for trick in [PLAIN, *DISGUISES]:
        if own := find("audit", trick, images):
            plain = find("audit", PLAIN, images)
            cost = f"{own['passes'] / plain['passes']:.1f}×" if plain else ""
            codes = ", ".join(f"`{code}`" for code in own["findings"] if code != "dummy-sink")
            on_all = figure(own), figure(find("by-hand", trick, images)), cost, codes
            first = own | {"accuracy": statistics.mean(own["each_image"][:few])}
            slow = find("autoattack", trick, few), find("wall", trick, few)
            rows.append([f"`{trick}`", *on_all, *map(figure, [any(slow) and first, *slow])])
    measured = [column for column in zip(*rows, strict=True) if any(column[1:])]
    report([list(row) for row in zip(*measured, strict=True)], f"## `{name}`")


def main():
    options = parser(__doc__, images=200)
    options.add_argument("--defenses", nargs="+", default=DEFENSES)
    options.add_argument("--tricks", nargs="*", default=[PLAIN, *DISGUISES])
    options.add_argument("--kinds", nargs="+", default=["audit", "by-hand", "wall", "autoattack"])
    options.add_argument("--slow-images", type=int, default=20, help="For walls and AutoAttack.")
    options.add_argument("--out", type=Path, default=Path("disguises.jsonl"))
    arguments = options.parse_args()
    arguments.out.touch()
    done = [json.loads(line) for line in arguments.out.read_text().splitlines()]
    for name, trick, kind in itertools.product(
        arguments.defenses, arguments.tricks, arguments.kinds
    ):
        count = arguments.slow_images if kind in ("wall", "autoattack") else arguments.images
        key = {"kind": kind, "defense": name, "trick": trick, "images": count}
        if not any(key.items() <= each.items() for each in done):
            images, labels = (part[:count] for part in test_images(arguments, name))
            with torch.no_grad():
                done.append(key | measure(kind, name, trick, images, labels))
            with arguments.out.open("a") as file:
                print(json.dumps(done[-1]), file=file)
    for name in arguments.defenses:
        print_table(name, done, arguments.images, arguments.slow_images)


if __name__ == "__main__":
    main()
