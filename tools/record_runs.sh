#!/usr/bin/env bash
# Makes the recorded runs in assets/runs from data/cifar10-test.npz and data/cifar100-test.npz.
# Finished runs are skipped and unfinished ones resumed: delete a folder to record it again.
# With an argument, it makes only the runs whose names match that pattern.
set -euo pipefail
cd "$(dirname "$0")/.."
only=${1:-.}

record() { # NAME DEFENSE... OPTION...
  local name=$1 data=${2%%/*}
  shift
  [[ $name =~ $only ]] || return 0
  dawa bench --defense "$@" --data "data/$data-test.npz" --limit 1000 --out "assets/runs/test/$name"
}

loop=pgd,cw,mifpe,dawa,dawa-mt
for data in cifar10 cifar100; do
  record "$data-pgd-at+ducat" "$data/pgd-at+ducat" --attacks "$loop,autoattack"
  record "$data-pgd-at" "$data/pgd-at" --attacks "$loop"
  for method in mart+ducat consistency+ducat; do
    record "$data-$method" "$data/$method" --attacks "$loop,autoattack,autoattack-folded"
  done
done
record cifar100-control-autoattack cifar100/pgd-at --attacks autoattack-folded
record cifar10-audit cifar10/{mart,consistency}+ducat --attacks audit
record cifar100-audit cifar100/{mart,consistency}+ducat cifar100/pgd-at --attacks audit
record cifar10-pgd-at+reject cifar10/pgd-at+reject --attacks pgd,dawa
record cifar10-reject-audit cifar10/pgd-at+reject --attacks audit
record cifar10-reject-autoattack cifar10/pgd-at+reject --attacks autoattack
record cifar10-undefended cifar10/undefended --attacks pgd,dawa,audit
record cifar100-self-ensemble cifar100/self-ensemble --attacks pgd,dawa,audit
record sweep-c cifar10/{pgd-at,mart,consistency}+ducat --attacks dawa --c 0.1,0.5,1,4,10,100
record sweep-eps cifar10/pgd-at+ducat --attacks pgd,dawa --eps 2/255,4/255,12/255,16/255

if [[ gallery =~ $only ]]; then
  dawa bench --defense cifar10/pgd-at+ducat cifar10/pgd-at cifar100/pgd-at+ducat --data gallery \
    --attacks "$loop,autoattack,audit" --out assets/runs/gallery/all
fi
# The three that remain are timed, so nothing else may run beside them.
if [[ timed =~ $only ]]; then
  python benchmarks/audit_vs_autoattack.py --out assets/runs/test
fi
