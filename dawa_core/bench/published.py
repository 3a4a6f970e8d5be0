"""Published figures, in %. Nothing here was measured by this project."""

from collections.abc import Collection

from dawa_core.models.bundled import DEFAULT, LARGE

SOURCE = "Table 1 of the DAWA paper: ResNet-18, L∞ 8/255"
_COLUMNS = ("clean", "pgd", "cw", "mifpe", "dawa", "autoattack", "dawa-mt")
_ROWS = {
    "cifar10/pgd-at+ducat": (88.81, 62.71, 73.03, 65.14, 32.01, 58.61, 29.52),
    "cifar10/mart+ducat": (80.65, 57.81, 58.23, 56.76, 40.65, 50.18, 39.83),
    "cifar10/consistency+ducat": (89.51, 63.80, 74.90, 66.59, 34.04, 57.18, 31.32),
    "cifar100/pgd-at+ducat": (70.71, 29.56, 48.60, 28.54, 16.56, 25.20, 10.55),
    "cifar100/mart+ducat": (56.73, 34.32, 29.66, 29.44, 20.92, 27.44, 17.33),
    "cifar100/consistency+ducat": (72.29, 30.73, 49.95, 30.30, 19.16, 25.66, 14.21),
}
TABLE_1 = {name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _ROWS.items()}


def published_beside(defense: str, table: Collection[str]) -> dict[str, float]:
    """The row to show under a defense. Of two of one method, the paper's own network gets it."""
    if defense == DEFAULT and LARGE in table:
        return {}
    return TABLE_1.get(DEFAULT if defense == LARGE else defense, {})
