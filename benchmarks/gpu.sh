#!/usr/bin/env bash
# Every GPU figure that docs/speed.md has a target for, and shapes that nothing was tuned to. One JSON file for each.
#   benchmarks/gpu.sh FOLDER [NAME...]
set -u
out=$1
shift
wanted=" $* "
mkdir -p "$out"

bench() {
    local name=$1
    shift
    [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
    python -m h3run bench --json "$@" >"$out/$name.json" 2>"$out/$name.log" || echo "$name failed: see $out/$name.log"
}

quick=(--methods exact --steps 4)
bench headline --methods baseline,exact,fp8 --steps 6
bench whole-clips --methods exact,fp8,fast
bench warm-caches "${quick[@]}"
bench 44-gib "${quick[@]}" --memory-cap 44
bench 22-gib "${quick[@]}" --memory-cap 22
bench 22-frames --methods baseline,exact --steps 4 --num-frames 22
bench 243-frames "${quick[@]}" --num-frames 243
bench 1344x768 "${quick[@]}" --width 1344 --height 768
bench guidance "${quick[@]}" --cfg-scale 3
bench long-prompt "${quick[@]}" --prompt-tokens 1000
bench varied-clauses "${quick[@]}" --varied-clauses
