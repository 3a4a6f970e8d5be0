import threading

import pytest
import torch
from torch import nn
from toys import random_images, small_convnet

import dawa_core as dawa
from dawa_core.backends.prepared import prepare


def tuned(module, classes=3):
    images = random_images(4, (3, 8, 8))
    model = prepare(dawa.Defense(module, classes), images, torch.device("cpu"), False).real.exact
    assert torch.allclose(model(images), module(images), atol=1e-4)
    return model


def norms(module):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.net, self.run = small_convnet(3), forward

    def forward(self, images):
        return self.run(self.net, images)


def test_batch_norm_is_fused_in_a_private_copy(flagship):
    model = tuned(flagship.module, 10)
    assert (norms(flagship.module), norms(model.module)) == (9, 0)
    assert model.memory_format == torch.channels_last
    assert not any(weight.requires_grad for weight in model.module.parameters())


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net[2:](net[1](y := net[0](x)) + y),
        lambda net, x: net[2:](net[1](net[0](x)) + net[0](x.flip(3))),
        lambda net, x: net[2:](net[1](net[0](x).relu())),
    ],
    ids=["read twice", "called twice", "something between"],
)
def test_a_fusion_that_would_change_the_model_is_not_made(forward):
    assert norms(tuned(Custom(forward)).module) == 1


def test_a_hook_that_fusing_would_lose_is_noticed():
    module = small_convnet(3)
    module[1].register_forward_hook(lambda _, __, output: output * 2)
    assert norms(tuned(module).module) == 1


def test_a_model_that_uses_view_keeps_its_memory_format():
    model = tuned(Custom(lambda net, x: net[5](net[:4](x).view(len(x), -1))))
    assert (norms(model.module), model.memory_format) == (0, torch.contiguous_format)


def test_a_model_that_cannot_be_copied_is_used_as_it_is():
    module = small_convnet(3)
    module.lock = threading.Lock()
    assert tuned(module).module is module
    images = random_images(4)
    defense = dawa.Defense(module, 3)
    assert not dawa.run_attack(
        defense, images, defense.predict(images), "dawa-mt", 0.9, 5
    ).robust.all()
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
