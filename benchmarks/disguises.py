"""The audit on one model in several disguises, none of which makes it more robust."""

import torch
from shared import parser, report, test_images
from torch import nn

import dawa_core as dawa


class Disguised(nn.Module):
    def __init__(self, module, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.module, self.before, self.after = module, before, after

    def forward(self, images):
        return self.after(self.module(self.before(images)))


def through_numpy(images):
    return torch.from_numpy(images.detach().cpu().numpy()).to(images.device)


options = parser(__doc__, images=500)
options.add_argument("--defense", default="cifar10/pgd-at+ducat")
options.add_argument("--black-box-images", type=int, default=50)
arguments = options.parse_args()
plain = dawa.load_defense(arguments.defense)
images, labels = test_images(arguments, arguments.defense)
rows = [["Model", "Images", "Audited accuracy", "Findings"]]


def audit(title, count=None, surrogate=None, **disguise):
    module = Disguised(plain.module, **disguise)
    defense = dawa.Defense(module, plain.num_classes, surrogate=surrogate)
    found = dawa.run_audit(defense, images[:count], labels[:count])
    codes = ", ".join(f"`{finding.code}`" for finding in found.findings)
    rows.append([title, str(len(found.robust)), f"{found.robust_accuracy:.1%}", codes])


audit("Plain")
audit("Softmax", after=lambda z: z.softmax(1))
audit("Logits × 1,000", after=lambda z: z * 1000)
audit("Logits × 0.001", after=lambda z: z * 0.001)
audit("Gaussian noise of 0.005", before=lambda x: x + 0.005 * torch.randn_like(x))
audit("Input rounded to 8 bits", before=lambda x: (x * 255).round() / 255)
audit("NumPy round trip, with a surrogate", surrogate=plain.module, before=through_numpy)

# Black-box attacks cost thousands of queries an image, so they get fewer images.
if few := arguments.black_box_images:
    audit("NumPy round trip", few, before=through_numpy)
    subject = plain, images[:few], labels[:few]
    left = dawa.run_attack(
        *subject, "autoattack-folded", version="custom", stages=["square"]
    ).robust
    left[left.clone()] = dawa.run_attack(
        plain, images[:few][left], labels[:few][left], "rays"
    ).robust
    rows.append(["Plain, under Square and RayS alone", str(few), f"{left.float().mean():.1%}", ""])
report(rows)
