"""Small networks with the key names and forward passes of the published families.

They share no code with the loader, so equal logits show that it reads those families right.
"""

import torch
from torch import nn
from torch.nn import functional as F

ACTIVATIONS = {"relu": F.relu, "swish": F.silu, "gelu": F.gelu}


def conv(inputs, outputs, kernel, stride=1, padding=None):
    padding = kernel // 2 if padding is None else padding
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


class CifarResNet(nn.Module):
    def __init__(
        self, outputs=10, bottleneck=False, activation="relu", channels=3, stride=1, depths=(1,) * 4
    ):
        super().__init__()
        self.act, self.stages = ACTIVATIONS[activation], len(depths)
        self.conv1, self.bn1, width = conv(channels, 8, 3, stride), nn.BatchNorm2d(8), 8
        for stage, depth in enumerate(depths):
            blocks, planes = nn.ModuleList(), 8 * (stage + 1)
            for number in range(depth):
                step = 2 if stage and not number else 1
                if bottleneck:
                    convs = [conv(width, planes, 1), conv(planes, planes, 3, step)]
                    convs.append(conv(planes, 4 * planes, 1))
                else:
                    convs = [conv(width, planes, 3, step), conv(planes, planes, 3)]
                block, wide = holder(shortcut=nn.Sequential()), convs[-1].out_channels
                for index, layer in enumerate(convs, 1):
                    block.add_module(f"conv{index}", layer)
                    block.add_module(f"bn{index}", nn.BatchNorm2d(layer.out_channels))
                if step == 2 or wide != width:
                    block.shortcut.extend([conv(width, wide, 1, step), nn.BatchNorm2d(wide)])
                blocks.append(block)
                width = wide
            self.add_module(f"layer{stage + 1}", blocks)
        self.linear = nn.Linear(width, outputs)

    def forward(self, x):
        x = self.act(self.bn1(self.conv1(x)))
        for stage in range(self.stages):
            for b in getattr(self, f"layer{stage + 1}"):
                y = b.bn2(b.conv2(self.act(b.bn1(b.conv1(x)))))
                if hasattr(b, "conv3"):
                    y = b.bn3(b.conv3(self.act(y)))
                x = self.act(y + b.shortcut(x))
        return self.linear(x.mean((2, 3)))


class PreActResNet(nn.Module):
    def __init__(self, outputs=10, shortcut="activated", last_norm=False):
        super().__init__()
        self.reads_raw = shortcut == "raw"
        self.conv1, width = conv(3, 8, 3), 8
        for stage, planes in enumerate((8, 16, 24, 32), 1):
            step = 1 if stage == 1 else 2
            block = holder(
                bn1=nn.BatchNorm2d(width),
                conv1=conv(width, planes, 3, step),
                bn2=nn.BatchNorm2d(planes),
                conv2=conv(planes, planes, 3),
            )
            if step == 2:
                block.shortcut = nn.Sequential(conv(width, planes, 1, step))
            self.add_module(f"layer{stage}", nn.ModuleList([block]))
            width = planes
        self.bn = nn.BatchNorm2d(width) if last_norm else None
        self.linear = nn.Linear(width, outputs)

    def forward(self, x):
        x = self.conv1(x)
        for (b,) in (self.layer1, self.layer2, self.layer3, self.layer4):
            y = b.bn1(x).relu()
            if hasattr(b, "shortcut"):
                x = b.shortcut(x if self.reads_raw else y)
            x = x + b.conv2(b.bn2(b.conv1(y)).relu())
        return self.linear((self.bn(x).relu() if self.bn else x).mean((2, 3)))


class TradesWideResNet(nn.Module):
    def __init__(self, outputs=10, head="fc", sub_block=True):
        super().__init__()
        self.head, self.conv1 = head, conv(3, 16, 3)
        self.block1 = self.stage(16, 32, 1)
        if sub_block:
            self.sub_block1 = self.stage(16, 32, 1)
        self.block2, self.block3 = self.stage(32, 40, 2), self.stage(40, 48, 2)
        self.bn1 = nn.BatchNorm2d(48)
        self.add_module(head, nn.Linear(48, outputs))

    @staticmethod
    def stage(inputs, outputs, stride):
        blocks = [
            holder(
                bn1=nn.BatchNorm2d(width),
                conv1=conv(width, outputs, 3, step),
                bn2=nn.BatchNorm2d(outputs),
                conv2=conv(outputs, outputs, 3),
            )
            for width, step in ((inputs, stride), (outputs, 1))
        ]
        blocks[0].convShortcut = conv(inputs, outputs, 1, stride)
        return holder(layer=nn.ModuleList(blocks))

    def forward(self, x):
        x = self.conv1(x)
        for b in (*self.block1.layer, *self.block2.layer, *self.block3.layer):
            y = b.bn1(x).relu()
            x = b.convShortcut(y) if hasattr(b, "convShortcut") else x
            x = x + b.conv2(b.bn2(b.conv1(y)).relu())
        return getattr(self, self.head)(F.avg_pool2d(self.bn1(x).relu(), 8).flatten(1))


def same(layer, x):
    return layer(F.pad(x, (0, 1, 0, 1) if layer.stride == (2, 2) else (1, 1, 1, 1)))


class DeepMindWideResNet(nn.Module):
    def __init__(self, outputs=10):
        super().__init__()
        self.init_conv, self.layer = conv(3, 8, 3), nn.ModuleList()
        for inputs, planes, stride in ((8, 16, 1), (16, 24, 2), (24, 32, 2)):
            blocks = [
                holder(
                    batchnorm_0=nn.BatchNorm2d(width),
                    conv_0=conv(width, planes, 3, step, 0),
                    batchnorm_1=nn.BatchNorm2d(planes),
                    conv_1=conv(planes, planes, 3),
                )
                for width, step in ((inputs, stride), (planes, 1))
            ]
            blocks[0].shortcut = conv(inputs, planes, 1, stride)
            self.layer.append(holder(block=nn.ModuleList(blocks)))
        self.batchnorm, self.logits = nn.BatchNorm2d(32), nn.Linear(32, outputs)

    def forward(self, x):
        x = self.init_conv(x)
        for b in (block for group in self.layer for block in group.block):
            y = F.silu(b.batchnorm_0(x))
            x = b.shortcut(y) if hasattr(b, "shortcut") else x
            x = x + b.conv_1(F.silu(b.batchnorm_1(same(b.conv_0, y))))
        return self.logits(F.avg_pool2d(F.silu(self.batchnorm(x)), 8).flatten(1))


class DeepMindPreActResNet(nn.Module):
    def __init__(self, outputs=10):
        super().__init__()
        self.conv_2d, width = conv(3, 8, 3), 8
        for stage, planes in enumerate((8, 16, 24, 32)):
            step = 2 if stage else 1
            block = holder(
                batchnorm_0=nn.BatchNorm2d(width),
                conv_2d_1=conv(width, planes, 3, step, 0),
                batchnorm_1=nn.BatchNorm2d(planes),
                conv_2d_2=conv(planes, planes, 3),
            )
            if stage:
                block.shortcut = conv(width, planes, 3, step, 0)
            self.add_module(f"layer_{stage}", nn.ModuleList([block]))
            width = planes
        self.batchnorm, self.logits = nn.BatchNorm2d(32), nn.Linear(32, outputs)

    def forward(self, x):
        x = self.conv_2d(x)
        for (b,) in (self.layer_0, self.layer_1, self.layer_2, self.layer_3):
            y = same(b.conv_2d_1, F.silu(b.batchnorm_0(x)))
            x = same(b.shortcut, x) if hasattr(b, "shortcut") else x
            x = x + b.conv_2d_2(F.silu(b.batchnorm_1(y)))
        return self.logits(F.avg_pool2d(F.silu(self.batchnorm(x)), 4).flatten(1))


def scrambled(make, *arguments, **options):
    """A new network in eval mode, in which no batch norm is the identity."""
    torch.manual_seed(0)
    network = make(*arguments, **options)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.2)
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.3, 1)
    return network.eval().requires_grad_(False)
