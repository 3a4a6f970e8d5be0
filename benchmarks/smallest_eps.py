"""find_smallest_eps beside adversarial-library's FMN and PDPGD, which get the folded logits."""

import sys
from functools import partial
from math import inf
from unittest.mock import Mock

import torch
from shared import parser, report, test_images, timed

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit.run import Audit
from dawa_core.core.calling import FunctionModule
from dawa_core.core.threat import Threat

# adversarial-library imports a plotting server that it does not need, and that is hard to install.
sys.modules.setdefault("visdom", Mock())
from adv_lib.attacks import fmn, pdpgd  # noqa: E402

ORDERS = {"Linf": inf, "L2": 2}
PEERS = {"FMN": (fmn, "steps", 1000), "PDPGD": (pdpgd, "num_steps", 500)}


def peer_distances(attack, defense, images, labels, norm):
    folded = FunctionModule(lambda x: defense.layout.fold(defense.module(x)))
    adversarial = attack(folded, images, labels, norm=ORDERS[norm]).detach()
    anything = Threat.of(None, norm).widest(images)
    verdict = dawa.verify(defense, images, labels, adversarial, anything, norm)
    return verdict.distance.masked_fill(~verdict.broken, inf)


def compare(name, defense, images, labels, norm):
    curve, seconds = timed(lambda: dawa.find_smallest_eps(defense, images, labels, norm=norm))
    passes = (curve.gradients + curve.queries).float().mean().item()
    runs = {"Ours": (curve.eps, passes, seconds)}
    for title, (attack, option, steps) in PEERS.items():
        peer = partial(attack, **{option: steps})
        distances, seconds = timed(partial(peer_distances, peer, defense, images, labels, norm))
        runs[title] = distances, steps, seconds
    # Over the images that all broke, so that a peer's failures do not count against its mean.
    common = torch.stack([distances.isfinite() for distances, *_ in runs.values()]).all(0)
    for title, (distances, passes, seconds) in runs.items():
        mean = distances[common].mean() * Threat(norm).scale
        failures = str(int(distances.isinf().sum()))
        yield [name, norm, title, f"{mean:.4g}", failures, f"{passes:.0f}", f"{seconds:.1f}"]


def beside_the_audit(name, defense, images, labels):
    curve = dawa.find_smallest_eps(defense, images, labels)
    brief = Audit(full=True).run(Job.of(defense, images, labels), no_progress).smallest_eps
    for levels in (2, 4, 8, 12):
        eps = levels / 255
        audited = dawa.run_audit(defense, images, labels, eps).robust_accuracy
        shares = curve.accuracy_at(eps), (brief > eps).float().mean(), audited
        yield [name, f"{levels}/255", *(f"{share:.1%}" for share in shares)]


if __name__ == "__main__":
    options = parser(__doc__, images=200)
    options.add_argument("--peer-images", type=int, default=32, help="The peers are slow.")
    options.add_argument("--start", type=int, default=0)
    options.add_argument("defenses", nargs="*", default=["cifar10/pgd-at+ducat", "cifar10/pgd-at"])
    arguments = options.parse_args()
    distances = [["Defense", "Norm", "Search", "Mean distance", "Unbroken", "Passes", "Seconds"]]
    accuracies = [["Defense", "ε", "The curve", "A report's curve", "A separate audit"]]
    for name in arguments.defenses:
        loaded = dawa.load_defense(name)
        x, y = (part.to(loaded.device) for part in test_images(arguments, name, arguments.start))
        right = (loaded.predict(x) == y).nonzero()[: arguments.peer_images, 0]
        for norm in ORDERS:
            distances += compare(name, loaded, x[right], y[right], norm)
        accuracies += beside_the_audit(name, loaded, x, y)
    report(distances)
    report(accuracies)
