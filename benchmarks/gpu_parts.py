"""The parts of gpu.py. Each takes the command's arguments, and tells its own results."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyautoattack
import torch
import torch.nn.functional as F
from picking import official
from shared import timed

import dawa_core as dawa
from dawa_core.bench.graph_trial import difference_made_by_graphs
from dawa_core.core.threat import Threat
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import DEFAULT
from dawa_core.support.devices import choose_device
from dawa_core.support.graphs import GRAPHS_VARIABLE, TALLY, record

EPS = Threat().eps
GOAL_RATE, GOAL_AUDIT_SECONDS, GOAL_TRACE_SECONDS = 35_000, 12, 0.15
# Each device has its own random starts, and a randomized model its own draws.
TOLERATED_DIFFERENCES = 2
SETTLED = """() => {
    const isIdle = document.querySelector('[data-test-script-state=notRunning] .dawa')
        && !document.querySelector('[data-testid=stProgress]');
    if (!isIdle || !window.idleSince) window.idleSince = performance.now();
    return performance.now() - window.idleSince > 2000;
}"""


def tell(arguments, name: str, **result) -> None:
    line = json.dumps({"name": name, **result})
    with arguments.out.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def gallery_of(arguments):
    gallery, rows = load_gallery("cifar10"), slice(2 if arguments.small else None)
    return gallery.images(rows), gallery.labels[rows]


def images_for(arguments, count: int):
    """Test images if --data has them, and otherwise the gallery's, each shifted in many ways."""
    count = 4 if arguments.small else min(count, arguments.images)
    if arguments.data and Path(arguments.data, "cifar10-test.npz").exists():
        data = official("cifar10", arguments.data, limit=count)
        return data.images().contiguous(), data.labels
    tell(arguments, "images", note="With no test set in --data, these are copies of the gallery's.")
    gallery, generator = load_gallery("cifar10"), torch.Generator().manual_seed(0)
    rows = torch.arange(count) % len(gallery)
    shifts = torch.randint(-3, 4, (count, 2), generator=generator).tolist()
    shifted = [x.roll(by, (1, 2)) for x, by in zip(gallery.images(rows), shifts, strict=True)]
    return torch.stack(shifted), gallery.labels[rows]


def without_and_with_graphs():
    for switch in ("0", "1"):
        os.environ[GRAPHS_VARIABLE] = switch
        yield switch == "1"


def plain_pgd(module, images, labels, steps: int):
    """As anybody would write it, under torch's default settings."""
    device, found = choose_device(), []
    for x, y in zip(images.to(device).split(1000), labels.to(device).split(1000), strict=True):
        attacked = (x + EPS * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
        for _ in range(steps):
            loss = F.cross_entropy(module(attacked.requires_grad_()), y)
            gradient = torch.autograd.grad(loss, attacked)[0]
            attacked = (attacked.detach() + EPS / 4 * gradient.sign()).clamp(x - EPS, x + EPS)
            attacked = attacked.clamp(0, 1)
        found.append(attacked.cpu())
    return torch.cat(found)


def rates(arguments) -> None:
    """Gradients a second over a whole call, with its preparation and its referee."""
    defense = dawa.load_defense(arguments.defense, device=choose_device())
    (images, labels), steps = images_for(arguments, 4000), 2 if arguments.small else 100
    module, first = defense.module.eval().requires_grad_(False), slice(1000)
    plain_pgd(module, images[first], labels[first], 1)
    _, seconds = timed(lambda: plain_pgd(module, images[first], labels[first], steps))
    plain = len(images[first]) * steps / seconds
    tell(arguments, "rate of a plain PGD loop", gradients_a_second=round(plain))
    dawa.run_attack(defense, images, labels, steps=steps // 2)  # It meets each size of batch.
    for name in ("pgd", "cw", "dawa"):
        found, seconds = timed(lambda: dawa.run_attack(defense, images, labels, name, steps=steps))  # noqa: B023
        rate = int(found.gradients.sum()) / seconds
        result = {"gradients_a_second": round(rate), "robust_accuracy": found.robust_accuracy}
        tell(arguments, f"rate of {name}", **result, meets_goal=rate >= max(2 * plain, GOAL_RATE))


def audit(arguments) -> None:
    images, labels = images_for(arguments, 10_000)

    def run(name, count, module_on):
        defense = dawa.load_defense(arguments.defense, device=module_on)
        found, seconds = timed(lambda: dawa.run_audit(defense, images[:count], labels[:count]))
        result = {"images": len(found), "seconds": round(seconds, 2)}
        if len(found) == 10_000:
            result["meets_goal"] = seconds <= GOAL_AUDIT_SECONDS
        result["stages"] = {stage.name: round(stage.seconds, 2) for stage in found.stages}
        tell(arguments, name, **result, robust_accuracy=found.robust_accuracy)

    run("audit, the first in its process", 1000, choose_device())
    run("audit of a module on the CPU", 1000, "cpu")
    for graphs in without_and_with_graphs():
        run("audit with graphs" if graphs else "audit", len(images), choose_device())


def trace(arguments) -> None:
    defense = dawa.load_defense(DEFAULT, device=choose_device())
    (images, labels), steps = gallery_of(arguments), 6 if arguments.small else 100

    def run():
        return list(dawa.trace_attack(defense, images[0], labels[0], steps=steps))

    for graphs in without_and_with_graphs():
        run()
        seconds = sorted(timed(run)[1] for _ in range(3))[1]
        result = {"seconds": round(seconds, 3), "meets_goal": seconds <= GOAL_TRACE_SECONDS}
        tell(arguments, "trace with graphs" if graphs else "trace", steps=steps, **result)


def autoattack(arguments) -> None:
    """The package itself on the folded logits, under torch's default settings, and the audit."""
    defense = dawa.load_defense(arguments.defense, device=choose_device())
    module, (images, labels) = defense.module.eval(), images_for(arguments, 100)
    found, seconds = timed(lambda: dawa.run_audit(defense, images, labels))
    result = {"images": len(images), "seconds": round(seconds, 2)}
    tell(arguments, "audit beside AutoAttack", **result, robust_accuracy=found.robust_accuracy)
    short = {"version": "custom", "attacks": ["apgd-ce"]} if arguments.small else {}
    package = pyautoattack.AutoAttack(
        lambda x: defense.layout.fold(module(x)), eps=EPS, seed=0, device=choose_device(), **short
    )
    if arguments.small:
        package.apgd.n_restarts, package.apgd.n_iter = 1, 5
    (attacked, _), seconds = timed(lambda: package.run_standard_evaluation(images, labels))
    accuracy = dawa.verify(defense, images, labels, attacked).robust_accuracy
    result["seconds"] = round(seconds, 2)
    tell(arguments, "AutoAttack", **result, robust_accuracy=accuracy)


def graphs(arguments) -> None:
    """Replayed attacks against plain ones, and a recording that fails against the process."""
    device, steps = choose_device(), 6 if arguments.small else 30
    subject = dawa.load_defense(arguments.defense, device=device), *gallery_of(arguments)
    attacks = {name: {"steps": steps, "early_stop": False} for name in ("pgd", "dawa")}
    attacks["rays"] = {"queries": 2 * steps}
    if not arguments.small:
        attacks |= {"cw": {"norm": "L2"}, "mifpe": {}, "dawa-mt": {"steps": steps}, "audit": {}}
    for name, options in attacks.items():
        fault = difference_made_by_graphs(*subject, name, **options)
        tell(arguments, f"graphs: {name}", passed=fault is None, fault=fault)
    square = torch.eye(2).to(device)
    record(lambda: torch.linalg.inv(square), device)  # It waits, where no watch can see that.
    can_draw = bool(torch.rand_like(square).isfinite().all())
    dawa.run_attack(*subject, steps=2)
    tell(arguments, "graphs: going on after a failed recording", passed=can_draw, tally=TALLY)


def disguise(arguments, name: str) -> None:
    defense = dawa.disguise(dawa.load_defense(DEFAULT, device="cpu"), name)
    images, labels = (part[:12] for part in gallery_of(arguments))
    found, expected = (dawa.run_audit(defense, images, labels, device=d) for d in (None, "cpu"))
    different = int((found.robust != expected.robust).sum())
    is_same_kind = found.black_box_bound == expected.black_box_bound
    tell(
        arguments,
        f"disguise: {name}",
        passed=different <= TOLERATED_DIFFERENCES and is_same_kind,
        device=found.provenance.device,
        different_verdicts=different,
        findings=[[finding.code for finding in each.findings] for each in (found, expected)],
    )


def pages(arguments) -> None:
    """Each page of a real server must end with no error, and with verdicts of the CPU's kind."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from browsing import CHROMIUM, chromium, new_visitor, server

    from dawa_core.ui.shell import PAGES

    if not CHROMIUM:
        tell(arguments, "pages", passed=False, fault="There is no chromium on the PATH.")
        return
    with server() as on_gpu, server(DAWA_DEVICE="cpu") as on_cpu, chromium() as browser:
        for name in ["attack"] if arguments.small else PAGES:
            tabs = [new_visitor(browser) for _ in range(2)]
            # The Audit page's slower attacks end early on an image that they can break.
            path = {"attack": "?steps=20", "audit": "audit?defense=cifar10/undefended&sample=1"}
            for tab, url in zip(tabs, (on_gpu, on_cpu), strict=True):
                tab.goto(f"{url}/{path.get(name, name)}")
            found, expected = (_once_settled(tab) for tab in tabs)
            passed = not found["errors"] and found["tones"] == expected["tones"]
            tell(arguments, f"page: {name}", passed=passed, found=found, on_cpu=expected)


def _once_settled(tab) -> dict[str, list[str]]:
    tab.wait_for_function(SETTLED, polling=200, timeout=0)
    banners = tab.locator(".banner")
    shown = {
        "errors": tab.get_by_test_id("stAlertContentError").all_inner_texts(),
        "tones": banners.evaluate_all("(all) => all.map((banner) => banner.className)"),
        "verdicts": banners.locator("strong").all_inner_texts(),
    }
    tab.context.close()
    return shown


def processes(arguments) -> None:
    """`dawa bench` in two processes under torchrun, against one."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    bench = ["-m", "dawa_core", "bench", f"--defense={DEFAULT}", "--data=gallery", "--json"]
    bench += ["--attacks=dawa", "--chunk=2", "--limit=4", "--steps=3"]
    figures = []
    for launcher in ([], torchrun):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, *launcher, *bench, f"--out={out}"]
            printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        figures.append([row["robust_accuracy"] for row in json.loads(printed)["rows"]])
    tell(arguments, "two processes", passed=figures[0] == figures[1], figures=figures)


def doctor(arguments) -> None:
    command = [sys.executable, "-m", "dawa_core", "doctor"]
    done, seconds = timed(lambda: subprocess.run(command, stdout=subprocess.PIPE, text=True))
    tell(arguments, "doctor", passed=not done.returncode, seconds=round(seconds), said=done.stdout)


TIMINGS = {part.__name__: part for part in (rates, audit, trace, autoattack)}
CHECKS = {part.__name__: part for part in (pages, graphs, processes, doctor, disguise)}
