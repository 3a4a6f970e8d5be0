"""Which device to compute on, and how to compute there reproducibly."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from dawa_core.support.errors import DawaError

DEVICE_VARIABLE = "DAWA_DEVICE"
CPU = torch.device("cpu")

Device = str | torch.device | None


def choose_device(requested: Device = None) -> torch.device:
    """The requested device, else the one in DAWA_DEVICE, else the accelerator, else the CPU."""
    name = str(requested or os.environ.get(DEVICE_VARIABLE) or "auto").strip().lower()
    if name in ("cpu", "cpu:0"):
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None and name == "auto":
        return CPU
    if accelerator is not None:
        if name in ("auto", accelerator.type):
            return torch.empty(0, device=accelerator.type).device  # With the current index.
        count = torch.get_device_module(accelerator).device_count()
        if name in [f"{accelerator.type}:{index}" for index in range(count)]:
            return torch.device(name)
    choices = f"auto, {accelerator.type} or cpu" if accelerator else "auto or cpu"
    raise DawaError(f"No device {name!r} here. Choose {choices}, or run dawa doctor.")


def describe_device(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return f"{torch.get_device_module(device).get_device_name(device)} ({device})"
    return {"cpu": "CPU", "mps": "Apple GPU (mps)"}.get(device.type, str(device))


def describe_hardware(device: torch.device) -> str:
    """With what a timing on it depends on."""
    if device.type != "cpu":
        return describe_device(device)
    kind = torch.backends.cpu.get_cpu_capability()
    if has_fast_bfloat16(device):
        kind += " with bfloat16"
    return f"CPU ({kind}), {torch.get_num_threads()} thread(s)"


def own_memory(device: torch.device) -> int:
    """A card's bytes, in use or not. 0 for a device that shares the machine's."""
    if device.type in ("cpu", "mps"):
        return 0
    return torch.get_device_module(device).get_device_properties(device).total_memory


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 itself: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.cpu._is_avx512_bf16_supported():
        return False
    # oneDNN may be missing, or held to older instructions by ONEDNN_MAX_CPU_ISA.
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cpu_by_default() -> AbstractContextManager[object]:
    """For libraries that make tensors without naming a device, and expect them on the CPU."""
    return nullcontext() if torch.get_default_device().type == "cpu" else CPU


_switches, _switches_lock, _users = ExitStack(), threading.Lock(), 0


@contextmanager
def reproducible(device: torch.device) -> Iterator[None]:
    """True float32 and deterministic kernels, whatever the caller has set.

    torch's switches are process-wide, so the first thread in sets them and the last one out
    restores them.
    """
    global _users
    with _switches_lock:
        if not _users:
            _set_switches(_switches)
        _users += 1
    try:
        with ExitStack() as casts:
            # The model and its copy may be on two devices, and each has an autocast of its own.
            for kind in {"cpu", device.type, (torch.accelerator.current_accelerator() or CPU).type}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    casts.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        with _switches_lock:
            _users -= 1
            if not _users:
                _switches.close()


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """The modes that attacks expect, whatever the caller's are."""
    with torch.inference_mode(False), torch.no_grad(), reproducible(device):
        yield


def _set_switches(undo: ExitStack) -> None:
    def switch(owner: Any, name: str, value: object) -> None:
        if (old := getattr(owner, name)) != value:
            undo.callback(setattr, owner, name, old)
            setattr(owner, name, value)

    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]
    for operation in operations:
        undo.callback(_restore_precision, operation, operation.fp32_precision)
    # torch has an older set of switches too. Reading one raises when the two sets disagree.
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        switch(cudnn, "allow_tf32", False)
    for operation in operations:
        operation.fp32_precision = "ieee"
    switch(cudnn, "deterministic", True)
    switch(cudnn, "benchmark", False)


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # It may only have inherited its value.
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
