"""How many of RobustBench's L∞ entries load from their weights alone, and as the same function?

    pip install --no-deps robustbench==1.1.1 torchdiffeq geotorch gdown
    python benchmarks/robustbench_zoo.py

Nothing is downloaded: each architecture is built by RobustBench's code, with generated weights.
WideResNets are built shallow and narrow, which changes no layer's kind. A CIFAR model's batch
norms are fitted to images, and its own predictions serve as labels, so that detection has
evidence as it has for a trained model. An ImageNet model is judged with no images.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stdout
from functools import partial, wraps
from importlib.util import find_spec, module_from_spec
from inspect import signature
from itertools import product
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

from dawa_core.bench.tables import markdown_table
from dawa_core.data.datasets import Dataset
from dawa_core.data.gallery import GALLERIES, load_gallery
from dawa_core.models.checkpoints.checkpoint import has_known_keys
from dawa_core.models.checkpoints.choosing import examine, open_chosen
from dawa_core.models.checkpoints.libraries import Unfilled
from dawa_core.models.checkpoints.options import Overrides
from dawa_core.models.checkpoints.weights import find_weight_sets
from dawa_core.support.errors import DawaError

LOADS, ASKS = "Loads", "Loads once confirmed"
STOPS, SILENT = "Stops with a message", "Another function in silence"
OUTCOMES = (LOADS, ASKS, STOPS, SILENT)
SMALL = {"depth": 16, "widen_factor": 2, "width": 2, "depth_configs": [2, 2, 2]}
SMALL["channel_configs"] = [16, 32, 64, 48]
PIXELS = torch.cat([load_gallery(name).images() for name in GALLERIES])


def zoo():
    """Each data set's entries, as functions that build them."""
    # The package's own __init__ imports its downloaders and attacks.
    sys.modules["robustbench"] = module_from_spec(find_spec("robustbench"))
    from robustbench.model_zoo import architectures, model_dicts
    from robustbench.model_zoo.enums import ThreatModel

    for family in (
        architectures.wide_resnet.WideResNet,
        architectures.dm_wide_resnet.DMWideResNet,
        architectures.robust_wide_resnet.RobustWideResNet,
        architectures.robust_resnet.PreActResNet,
        architectures.Meansparse_wrn_70_16.DMWideResNet,
        architectures.Meansparse_wrn_94_16.MeanSparse_DMWideResNet,
    ):
        family.__init__ = made_small(family.__init__)
    torch.Tensor.cuda = lambda tensor: tensor  # Two constructors call it.
    resnet50 = torchvision.models.resnet50
    torchvision.models.resnet50 = lambda pretrained=False, **options: resnet50(**options)
    for data, by_threat in model_dicts.items():
        entries = {}
        for name, entry in by_threat[ThreatModel.Linf].items():
            in_timm = f"{name}_{data.value}_linf".lower().replace("-", "_")
            by_timm = partial(timm.create_model, in_timm)
            entries[name] = by_timm if timm.is_model(in_timm) else entry["model"]
        yield data.value, entries


def made_small(initialise):
    @wraps(initialise)
    def small(*arguments, **options):
        bound = signature(initialise).bind(*arguments, **options)
        bound.apply_defaults()
        initialise(**{name: SMALL.get(name, value) for name, value in bound.arguments.items()})

    return small


def generated(build):
    torch.manual_seed(0)
    model = build().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # Many start at 0 or 1, which would hide a misplaced layer.
            weight += 0.1 * torch.randn_like(weight)
    return model


def fitted_to_images(model, classes):
    """Labelled images on which the model is right, after seeing only their mirror images."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    features = []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        model(PIXELS.flip(3))
    # Without its answer to the average image, it predicts many classes and not one.
    mean = features[0].mean(0)
    head.weight -= head(mean)[:, None] * mean / mean.square().sum()
    return Dataset("images", PIXELS, model.eval()(PIXELS).argmax(1), classes)


def judge(build, data_name, path):
    try:
        with Unfilled():  # The keys alone stop most of the largest, so their weights are not drawn.
            keys = build().state_dict()
    except ValueError:  # Geotorch checks the weights of a new layer.
        keys = build().state_dict()
    sets = find_weight_sets(keys, path.name, has_known_keys)
    if not any(each.is_known and not each.unexplained for each in sets):
        return STOPS, "No known network explains all of its keys."
    model = generated(build)
    torch.save(model.state_dict(), path)
    data, images = None, nn.functional.interpolate(PIXELS[:1], 224)
    try:
        if data_name in GALLERIES:
            open_chosen(path, Overrides())
            data, images = fitted_to_images(model, load_gallery(data_name).class_names), PIXELS[:2]
            torch.save(model.state_dict(), path)
        checkpoint, detection = examine(path, Overrides(), data, torch.device("cpu"), None, False)
    except DawaError as error:
        return STOPS, str(error).partition(". ")[0]
    expected = model(images)

    def is_same(answers):
        opened, found = checkpoint, detection
        if "architecture" in answers:  # Some are built only when they are named.
            named = Overrides(architecture=answers["architecture"])
            opened, found = examine(path, named, data, torch.device("cpu"), None, False)
        variant = found.variant | answers
        # Far above float32 rounding, and far below what a wrong layer changes.
        apart = (opened.network(variant)(images) - expected).abs().max()
        return variant["size"] == str(images.shape[-1]) and apart < 1e-3 * expected.abs().max()

    if not detection.unconfirmed:
        return LOADS if is_same({}) else SILENT, ""
    asked = [name for name in detection.unconfirmed if name in detection.variant.keys() - {"size"}]
    for values in product(*(detection.settings[name].choices for name in asked)):
        answers = dict(zip(asked, values, strict=True))
        if "weights" not in detection.unconfirmed and is_same(answers):
            return ASKS, " ".join(f"--{name} {value}" for name, value in answers.items())
    return STOPS, detection.question()[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="A pattern, such as cifar10/Ding2020MMA.")
    only, rows = parser.parse_args().only, [["Data set", "Entries", *OUTCOMES]]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for data_name, entries in zoo():
            counts, judged = Counter(), {}
            for name, build in entries.items():
                if not re.search(only, f"{data_name}/{name}"):
                    continue
                code = getattr(build, "__code__", None)  # Many entries are the same line of code.
                key = (code.co_code, code.co_names, code.co_consts) if code else build
                if key not in judged:
                    with redirect_stdout(None):  # Some constructors print.
                        judged[key] = judge(build, data_name, Path(folder, "model.pt"))
                counts[judged[key][0]] += 1
                print(f"{data_name}/{name}:", *judged[key], file=sys.stderr)
            rows.append([data_name, str(counts.total()), *(str(counts[o]) for o in OUTCOMES)])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
