"""The self-ensemble under PGD: through CrossMax, on the mean, and on the mean with EOT.

Published, for a ResNet-152 on CIFAR-100 at 8/255: over 20% (Fort's preliminary figure, 2024), and
14% (the adaptive attack's authors, with their budget corrected). Our small version shows the order.
"""

from shared import parser, report, test_images

import dawa_core as dawa

NAME = "cifar100/self-ensemble"
WAYS = {
    "Through CrossMax": {"smooth": False, "eot": 1},
    "On the mean": {"eot": 1},
    "On the mean, with EOT": {"eot": 10},
}

options = parser(__doc__, images=300)
options.add_argument("--steps", type=int, default=20)
arguments = options.parse_args()
subject = dawa.load_defense(NAME), *test_images(arguments, NAME)

rows = [["ε", "Clean", *WAYS]]
for eps in ("2/255", "8/255"):
    results = [
        dawa.run_attack(*subject, "pgd", eps, arguments.steps, **way) for way in WAYS.values()
    ]
    figures = [results[0].clean_accuracy, *(result.robust_accuracy for result in results)]
    rows.append([eps, *(f"{figure:.1%}" for figure in figures)])
report(rows)
