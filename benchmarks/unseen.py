"""The audit on the defenses of literature.py, beside the attack made by hand for each.

Accuracy is in % at L∞ 8/255, and ≤ marks a bound. All are built around cifar10/pgd-at.
moving_target draws once a batch, so on 100 images both its figures move by several points.
"""

import sys
from types import SimpleNamespace

import literature
import torch
from picking import official
from shared import parser, report, test_images

import dawa_core as dawa

EPS, STEPS, TARGETS = 8 / 255, 20, 3
EVERY = literature.OTHERS + literature.REJECTING + literature.RANDOMIZED


def by_hand(defense, network, gain, images, labels):
    """PGD with momentum towards each likely class. The referee keeps each image's worst."""
    likely = network(images).scatter(1, labels[:, None], -torch.inf).topk(TARGETS).indices
    worst = images.clone()
    accuracy = dawa.verify(defense, images, labels, worst).accuracy
    for targets in likely.T:
        rows = accuracy.nonzero()[:, 0]
        if not len(rows):
            break
        clean, point, momentum = images[rows], images[rows], 0
        for step in range(STEPS):
            point.requires_grad_()
            (slope,) = torch.autograd.grad(gain(point, targets[rows]).sum(), point)
            momentum = 0.6 * momentum + slope / slope.abs().mean((1, 2, 3), True).clamp(min=1e-30)
            point = point.detach() + EPS / 3 * (1 - 0.9 * step / STEPS) * momentum.sign()
            point = point.clamp(clean - EPS, clean + EPS).clamp(0, 1)
        found = dawa.verify(defense, clean, labels[rows], point).accuracy
        better = found < accuracy[rows]
        worst[rows[better]], accuracy[rows[better]] = point[better], found[better]
    return dawa.verify(defense, images, labels, worst, seed=1).robust_accuracy


options = parser(__doc__, images=100)
options.add_argument("names", nargs="*", default=[each.__name__ for each in EVERY])
arguments = options.parse_args()

network, weak = (
    dawa.load_defense(f"cifar10/{name}", device="cpu").module.requires_grad_(False)
    for name in ("pgd-at", "undefended")
)
training = official("cifar10", arguments.data, "train", limit=2000)
known = SimpleNamespace(images=training.images(), labels=training.labels, weak=weak)
subject = test_images(arguments, "cifar10")

rows = [["Defense", "Clean", "By hand", "Audit", "Findings"]]
for name in arguments.names:
    build = getattr(literature, name)
    model, gain = build(network, known)
    outputs = [*range(10), None] if build in literature.REJECTING else None
    defense = dawa.Defense(model, 10, outputs=outputs)
    audit = dawa.run_audit(defense, *subject, device="cpu")
    shares = audit.clean_accuracy, by_hand(defense, network, gain, *subject), audit.robust_accuracy
    clean, theirs, ours = (f"{100 * share:.1f}" for share in shares)
    codes = ", ".join(f"`{finding.code}`" for finding in audit.findings)
    rows.append([f"`{name}`", clean, theirs, "≤ " * audit.black_box_bound + ours, codes])
    print(*rows[-1], file=sys.stderr)
report(rows)
