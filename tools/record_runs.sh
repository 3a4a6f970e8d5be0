#!/usr/bin/env bash
# Makes the recorded runs in assets/runs, on their own images out of CIFAR's official test sets.
# Those are downloaded, unless DATA names a folder with cifar10-test.npz and cifar100-test.npz.
# Finished runs are skipped and unfinished ones resumed: delete a folder to record it again.
# With an argument, it makes only the runs whose names match that pattern.
set -euo pipefail
copies=${DATA:+$(realpath "$DATA")}
cd "$(dirname "$0")/.."
only=${1:-.}
picked=$(mktemp -d)
trap 'rm -r "$picked"' EXIT

is_due() { # NAME FOLDER
  [[ $1 =~ $only && ! -f $2/outcomes.npz ]]
}

record() { # NAME DEFENSE... OPTION...
  local name=$1 data=${2%%/*} out=assets/runs/test/$1
  shift
  is_due "$name" "$out" || return 0
  [[ -f $picked/$data-test.npz ]] || python benchmarks/picking.py "$data" "$picked" --data "$copies"
  dawa bench --defense "$@" --data "$picked/$data-test.npz" --limit 1000 --out "$out"
}

# Another chunk size can change a few borderline images, so each run keeps its own.
chunk=--chunk=250
# These take hours on a CPU, so each attack has a folder.
for attack in audit pgd cw mifpe dawa autoattack dawa-mt; do
  record "cifar10-large-$attack" cifar10/pgd-at+ducat-large --attacks "$attack" $chunk
done

loop=pgd,cw,mifpe,dawa,dawa-mt
for data in cifar10 cifar100; do
  record "$data-pgd-at+ducat" "$data/pgd-at+ducat" --attacks "$loop,autoattack" $chunk
  record "$data-pgd-at" "$data/pgd-at" --attacks "$loop" $chunk
  for method in mart+ducat consistency+ducat; do
    record "$data-$method" "$data/$method" --attacks "$loop,autoattack,autoattack-folded" $chunk
  done
done
record cifar100-control-autoattack cifar100/pgd-at --attacks autoattack-folded $chunk
for defense in cifar10/pgd-at+ducat cifar10/pgd-at cifar100/pgd-at+ducat; do
  record "${defense/\//-}-folded" "$defense" --attacks autoattack-folded --chunk=1000
done
for data in cifar10 cifar100; do
  record "$data-audit" "$data"/{pgd-at,mart,consistency}+ducat "$data/pgd-at" --attacks audit
done
record cifar10-pgd-at+reject cifar10/pgd-at+reject --attacks pgd,dawa $chunk
record cifar10-reject-audit cifar10/pgd-at+reject --attacks audit
record cifar10-reject-autoattack cifar10/pgd-at+reject --attacks autoattack $chunk
record cifar10-undefended cifar10/undefended --attacks pgd,dawa,audit
record cifar100-self-ensemble cifar100/self-ensemble --attacks pgd,dawa $chunk
record cifar100-self-ensemble-audit cifar100/self-ensemble --attacks audit
record sweep-c cifar10/{pgd-at,mart,consistency}+ducat --attacks dawa --c 0.1,0.5,1,4,10,100 $chunk
record sweep-eps cifar10/pgd-at+ducat --attacks pgd,dawa --eps 2/255,4/255,12/255,16/255 $chunk

if is_due gallery assets/runs/gallery/all; then
  dawa bench --defense cifar10/pgd-at+ducat cifar10/pgd-at cifar100/pgd-at+ducat --data gallery \
    --attacks "$loop,autoattack,audit" $chunk --out assets/runs/gallery/all
fi
