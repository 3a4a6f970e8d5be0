"""An audit through the library, the command and the page, of one image and of a set.

The two ResNets have seeded random weights, and their own answers for labels, so their figures show
the cost of the network's size and nothing about robustness.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from shared import parser, report, test_images, timed
from torch import nn
from torchvision.models import resnet18

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery
from dawa_core.data.images import encode_png

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from browsing import DAWA_APP, chromium, new_visitor, server  # noqa: E402

BUNDLED = "cifar10/consistency+ducat"
SAMPLE = 2


def cifar_resnet18():
    torch.manual_seed(0)
    network = resnet18(num_classes=10)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return dawa.Defense(network, input_shape=(3, 32, 32), outputs=range(10))


def imagenet_resnet18():
    torch.manual_seed(0)
    return dawa.Defense(resnet18(), input_shape=(3, 224, 224), outputs=range(1000))


def command(*words) -> float:
    whole = [sys.executable, "-m", "dawa_core", *map(str, words)]
    return timed(lambda: subprocess.run(whole, check=True, capture_output=True, cwd=HERE))[1]


def page_times(source: str, data: Path, browser) -> list[float | None]:
    """On a server that has drawn one verdict already. The page always makes the whole report."""
    offered = [f"--data={data}", *[f"--defense={source}"] * (source != BUNDLED)]
    chosen = f"&defense={source.replace('+', '%2B')}" * (source == BUNDLED)
    with server(DAWA_APP, *offered, cwd=HERE) as url:
        page = new_visitor(browser)
        page.set_default_timeout(900_000)

        def verdict(sample: int) -> None:
            page.goto(f"{url}/audit?sample={sample}{chosen}")
            page.get_by_role("button", name="HTML report").wait_for()

        verdict(1)
        one = timed(lambda: verdict(SAMPLE))[1]
        page.goto(f"{url}/audit?subject=data&data={data.name}{chosen}")
        page.get_by_role("button", name="Start the audit").click()
        return [one, None, timed(page.get_by_text("For a paper").wait_for)[1]]


def measure(title: str, source: str, images, labels, folder: Path, browser):
    defense = dawa.load_defense(source)
    if source != BUNDLED:
        images = (F.interpolate(images, defense.input_shape[1:]) * 255).round() / 255
        labels = defense.predict(images)
    image = load_gallery("cifar10").fitted(defense.input_shape).images()[SAMPLE]
    photo, data = folder / "photo.png", folder / "set.npz"
    photo.write_bytes(encode_png(image))
    np.savez(data, images=(images * 255).round().byte().numpy(), labels=labels.numpy())
    _, one = timed(lambda: dawa.run_audit(defense, image, defense.predict(image)))
    audited, many = timed(lambda: dawa.run_audit(defense, images, labels))
    library = [one, many, many + timed(lambda: audited.save(folder / "saved"))[1]]
    audit, whole = ("audit", f"--defense={source}"), f"--data={data}"
    reported = command(*audit, whole, f"--out={folder / 'run'}")
    by_command = [command(*audit, photo), command(*audit, whole, "--quick"), reported]
    times = {"Library": library, "Command": by_command, "Page": page_times(source, data, browser)}
    for interface, seconds in times.items():
        shown = ["" if each is None else f"{each:.1f} s" for each in seconds]
        yield [title, interface, shown[0], str(len(images)), *shown[1:]]


if __name__ == "__main__":
    arguments = parser(__doc__, images=200).parse_args()
    x, y = test_images(arguments, BUNDLED)
    cases = [
        (f"`{BUNDLED}`", BUNDLED, len(x)),
        ("ResNet-18, 32 x 32", "interfaces:cifar_resnet18", len(x) // 10),
        ("ResNet-18, 224 x 224, 1,000 classes", "interfaces:imagenet_resnet18", len(x) // 40),
    ]
    rows = [["Model", "Interface", "One image", "Images in the set", "Its figure", "Its report"]]
    with chromium() as launched:
        for name, model, count in cases:
            with tempfile.TemporaryDirectory() as scratch:
                rows += measure(name, model, x[:count], y[:count], Path(scratch), launched)
            print(*rows[-3:], sep="\n", file=sys.stderr)
    quick = [[f"`dawa {word}`", f"{command(word):.2f} s"] for word in ("--help", "list")]
    title = (
        "On one image, the library and the page are timed to the verdict. The command also starts "
        "Python,\nand then runs every attack and the search for the smallest ε."
    )
    report(rows, title)
    report([["Command", "Time"], *quick])
