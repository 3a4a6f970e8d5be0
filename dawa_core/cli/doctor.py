"""dawa doctor"""

from typer import Exit

from dawa_core.bench.checkup import IMAGES, check_attacks, gradient_rate, torch_build, unusable_gpu
from dawa_core.bench.graph_trial import fault_of_graphs
from dawa_core.cli import common
from dawa_core.models.bundled import DEFAULT
from dawa_core.support.devices import CPU, choose_device, describe_hardware
from dawa_core.support.graphs import GRAPHS_VARIABLE, graphs_are_on, has_graphs


def doctor(device: common.Device = None) -> None:
    """Is this machine's GPU used, and right?

    It compares short runs of each attack and of the audit there with the CPU's, measures the
    gradient rate, and tries CUDA graphs. If this torch cannot use your NVIDIA card, it says what to
    install. Exits with 1 if an attack fails or disagrees, or if graphs are on and fail.
    """
    print(torch_build())
    if advice := unusable_gpu():
        print(advice)
    chosen = choose_device(device)
    print(f"Device: {describe_hardware(chosen)}")
    print(f"\nImages left standing by short runs on {DEFAULT}, of {IMAGES}:", flush=True)
    checks = list(check_attacks(chosen))
    compared = chosen != CPU
    rows = [["Attack", "Result", str(chosen), *(["cpu"] if compared else [])]]
    for check in checks:
        result = check.fault or ("agrees" if compared else "runs")
        counts = [check.standing, *([check.standing_on_cpu] if compared else [])]
        rows.append([check.title, result, *("" if n is None else str(n) for n in counts)])
    common.print_table(rows, text_columns=2)
    if any(check.fault for check in checks):
        print(f"\nDo not trust figures from {chosen}. Use --device cpu, or set DAWA_DEVICE=cpu.")
        raise Exit(1)
    rate, precision = gradient_rate(chosen)
    print(f"\nGradient rate: {rate:,.0f} images a second, in {precision}.", flush=True)
    if has_graphs(chosen):
        _tell_of_graphs(fault_of_graphs(chosen), graphs_are_on(chosen))


def _tell_of_graphs(fault: str | None, are_on: bool) -> None:
    if fault is None:
        switch = "They are on." if are_on else f"{GRAPHS_VARIABLE}=1 switches them on."
        print(f"CUDA graphs gave the images of plain runs. {switch}")
        return
    print(f"CUDA graphs do not work here, so leave {GRAPHS_VARIABLE} unset. {fault}")
    if are_on:
        raise Exit(1)
