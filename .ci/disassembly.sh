#!/usr/bin/env bash
# Checks the kernels' machine code, in the module that `cargo build --features cuda` made last.
# Needs `. .ci/cuda-env.sh`.
set -euo pipefail
cd "$(dirname "$0")/.."

module=$(find "${CARGO_TARGET_DIR:-target}" -name module.fatbin -printf '%T@ %p\n' | sort -n | tail -1 | cut -d' ' -f2-)
vectorized='LDG.E.128 STG.E.128'
attention='LDGSTS.E.BYPASS.128 LDSM.16.M88.4 LDSM.16.MT88.4 HMMA.16816.F32.BF16'
gemm='LDGSTS.E.BYPASS.LTC256B.128 LDSM.16.M88.4 HMMA.16816.F32.BF16'
declare -A expected_instructions=(
    [embed_tokens]=$vectorized [select_rows]=$vectorized [add_rms_norm]=$vectorized [rope_and_store]=$vectorized [swiglu]=$vectorized
    [attention_64]=$attention [attention_128]=$attention [attention_merge]=LDG.E.128
    [skinny_gemm_16]=$gemm [skinny_gemm_32]=$gemm [skinny_gemm_64]=$gemm
    [adjust_logits]=LDG.E.64 [find_segment_maxima]=LDG.E.128 [sample_tokens]=LDG.E.128
)

exit_with_error() { echo "$1" >&2 && exit 1; }

for architecture in sm_80 sm_90; do
    usage=$(cuobjdump --gpu-architecture "$architecture" --dump-resource-usage "$module")
    (($(grep -c ' Function ' <<<"$usage") == ${#expected_instructions[@]})) || exit_with_error "$architecture has other kernels than ${!expected_instructions[*]}"
    # A register that spills needs a stack.
    ! grep -B1 -E '(STACK|LOCAL):[1-9]' <<<"$usage" || exit_with_error "a kernel spills on $architecture"
    for kernel in "${!expected_instructions[@]}"; do
        code=$(cuobjdump --gpu-architecture "$architecture" --dump-sass --function "$kernel" "$module")
        # ACQBULK is `griddepcontrol.wait`, which every kernel needs since any may be a dependent launch.
        [[ $architecture == sm_90 ]] && dependent_launch=ACQBULK || dependent_launch=
        for instruction in ${expected_instructions[$kernel]} $dependent_launch; do
            grep -qF "$instruction" <<<"$code" || exit_with_error "$kernel has no $instruction on $architecture"
        done
    done
    echo "$architecture: ${#expected_instructions[@]} kernels, with no spills and with the intended instructions"
done
