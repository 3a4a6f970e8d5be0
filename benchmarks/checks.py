"""The audit's checks on models that hide nothing: do they raise an alarm, and what do they cost?

The two ImageNet models are downloaded from Hugging Face. They get enlarged CIFAR images, their own
answers for labels, and an ε so small that some images hold, since the checks run on survivors.
"""

import timm
import torch.nn.functional as F
import transformers
from shared import parser, report, test_images, timed
from torch import nn
from torchvision.transforms import Normalize

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.audit.opening.race import Race
from dawa_core.models.bundled import BUNDLED, LARGE

CHECKS = ("Gradient checks", "Black-box check", "Transfer check")
QUICK = [name for name in BUNDLED if name not in (LARGE, "cifar100/self-ensemble")]
RESNET, VIT = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"


def imagenet_model(name):
    if name == RESNET:
        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
        normalise = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    else:
        network = transformers.AutoModelForImageClassification.from_pretrained(name)
        normalise = Normalize(0.5, 0.5)
    return dawa.Defense(nn.Sequential(normalise, network), outputs=range(1000))


def seconds_to_open(defense, images, labels):
    job = Job.of(defense, images, labels)
    with job.computing():
        return timed(lambda: Race(job, job.order, job.model).run())[1]


def row(name, defense, images, labels, eps):
    audit = dawa.run_audit(defense, images, labels, eps)
    opening = seconds_to_open(defense, images, labels)
    checks = sum(stage.seconds for stage in audit.stages if stage.name in CHECKS)
    codes = ", ".join(f"`{finding.code}`" for finding in audit.findings)
    sizes = f"{len(images):,}", eps, f"{100 * audit.robust_accuracy:.1f}", f"{audit.seconds:.1f} s"
    costs = (f"{seconds:.2f} s" for seconds in (opening, checks))
    return [f"`{name}`", *sizes, *costs, f"{(opening + checks) / audit.seconds:.1%}", codes]


options = parser(__doc__, images=1000)
options.add_argument("--models", nargs="+", default=[*QUICK, RESNET, VIT])
arguments = options.parse_args()

rows = [["Model", "Images", "ε", "Audit", "Its time", "Opening", "Checks", "Share", "Findings"]]
for name in arguments.models:
    if name in BUNDLED:
        rows.append(row(name, dawa.load_defense(name), *test_images(arguments, name), "8/255"))
    else:
        defense, (small, _) = imagenet_model(name), test_images(arguments, BUNDLED[0])
        large = F.interpolate(small[: 16 if name == RESNET else 4], 224, mode="bilinear")
        rows.append(row(name, defense, large, defense.predict(large), "0.02/255"))
report(rows)
