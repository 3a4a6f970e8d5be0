"""100-step attacks beside Foolbox's and torchattacks' PGD, and the cost of a traced step."""

import statistics
from functools import partial

import foolbox
import torch
import torch.nn.functional as F
import torchattacks
from shared import parser, report, test_images, timed

import dawa_core as dawa

EPS, STEPS = 8 / 255, 100


def peers(defense):
    model = foolbox.PyTorchModel(defense.module, (0, 1), defense.device)
    return {
        "Foolbox PGD": lambda x, y, steps: foolbox.attacks.LinfPGD(steps=steps).run(
            model, x, y, epsilon=EPS
        ),
        "torchattacks PGD": lambda x, y, steps: torchattacks.PGD(
            defense.module, EPS, 2 / 255, steps
        )(x, y),
    }


def peer_runs(defense, images, labels):
    """Each peer gets frozen weights, and runs a second time at the batch size that suits it."""
    for name, attack in peers(defense).items():

        def run(size, steps, attack=attack):
            batches = zip(images.split(size), labels.split(size), strict=True)
            return torch.cat([attack(x, y, steps) for x, y in batches]).cpu()

        def measure(size, run=run):
            adversarial, seconds = timed(lambda: run(size, STEPS))
            left = dawa.verify(defense, images, labels, adversarial).robust_accuracy
            return seconds, STEPS * len(images), left

        run(64, 1)
        best = min((32, 64, 128, 250), key=lambda n: timed(lambda: run(n, 3))[1])
        for size in dict.fromkeys((len(images), best)):
            yield f"{name}, batches of {size}", partial(measure, size)


def compare_attacks(defense, images, labels, rounds) -> None:
    def measure(attack, **options):
        result = dawa.run_attack(defense, images, labels, attack, EPS, STEPS, **options)
        return result.seconds, int(result.gradients.sum()), result.robust_accuracy

    theirs = dict(peer_runs(defense, images, labels))
    runs = theirs | {
        "Our PGD, no early stop": partial(measure, "pgd", early_stop=False),
        "Our PGD": partial(measure, "pgd"),
        "Our DAWA": partial(measure, "dawa"),
    }
    # They take turns, and each keeps its fastest round, since a shared machine's speed drifts.
    turns = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    timings = {name: min(turn[name] for turn in turns) for name in runs}
    fastest = min(timings[name][0] for name in theirs)
    peer_rate = STEPS * len(images) / fastest
    rows = [["Attack", "Seconds", "Gradients/s", "Per gradient", "End to end", "Survivors"]]
    for name, (seconds, gradients, left) in timings.items():
        ratios = f"{gradients / seconds / peer_rate:.2f}×", f"{fastest / seconds:.1f}×"
        rows.append([name, f"{seconds:.1f}", f"{gradients / seconds:,.0f}", *ratios, f"{left:.1%}"])
    report(rows)


def compare_one_step(defense, image, label) -> None:
    def bare():
        point = image[None].clone().requires_grad_()
        torch.autograd.grad(F.cross_entropy(defense.module(point), label[None]), point)[0].cpu()

    trace = dawa.trace_attack(defense, image, label, steps=500, early_stop=False)
    pairs = [(timed(bare)[1], timed(lambda: next(trace))[1]) for _ in range(500)]
    plain, traced = (statistics.median(times) for times in zip(*pairs, strict=True))
    figures = [f"{1000 * plain:.2f} ms", f"{1000 * traced:.2f} ms", f"{traced / plain:.2f}×"]
    report([["Bare forward and backward", "Traced step", "Ratio"], figures])


def rays_overhead(defense, images, labels) -> None:
    inside = []

    def classify(batch):
        answers, seconds = timed(lambda: defense.module(batch).argmax(1).cpu())
        inside.append(seconds)
        return answers

    result, seconds = timed(lambda: dawa.run_rays(classify, images, labels))
    broken = f"{int((result.success_at > 0).sum())} of {len(images)}"
    figures = [broken, f"{seconds:.1f}", f"{sum(inside) / seconds:.0%}"]
    report([["RayS: broken or wrong when clean", "Seconds", "Inside the model"], figures])


if __name__ == "__main__":
    options = parser(__doc__, images=500)
    options.add_argument("--defense", default="cifar10/pgd-at+ducat")
    options.add_argument("--rounds", type=int, default=3)
    arguments = options.parse_args()
    loaded = dawa.load_defense(arguments.defense)
    x, y = (part.to(loaded.device) for part in test_images(arguments, arguments.defense))
    compare_attacks(loaded, x, y, arguments.rounds)
    compare_one_step(loaded, x[0], y[0])
    x, y = (part[:100].to(loaded.device) for part in test_images(arguments, "cifar10/undefended"))
    rays_overhead(dawa.load_defense("cifar10/undefended"), x, y)
