# shellcheck shell=bash
# Prepares this shell to build `--features cuda` on x86-64 Linux, with or without a GPU:
#
#     . .ci/cuda-env.sh
#
# The first use installs CUDA 13.0 (1.3 GB) with micromamba, in $CUDA_PREFIX, or else in ~/.cache/cuda-13.0.

sgr_use_cuda() {
    local prefix=${CUDA_PREFIX:-$HOME/.cache/cuda-13.0}
    local toolkit=$prefix/targets/x86_64-linux
    local packages=(
        cuda-version=13.0
        cuda-nvcc-impl cuda-cuobjdump cuda-nvdisasm
        cuda-driver-dev cuda-cudart-dev cuda-nvrtc-dev
        libcublas-dev libcurand-dev
    )

    # This link is created last, so an interrupted install is repeated.
    local stub=$prefix/stub-driver/libcuda.so.1
    if [[ ! -e $stub ]]; then
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            "${packages[@]}" || return
        mkdir -p "${stub%/*}" || return
        ln -sf "$toolkit/lib/stubs/libcuda.so" "$stub" || return
    fi

    export CUDA_HOME=$toolkit
    export PATH=$prefix/bin:$PATH
    export LD_LIBRARY_PATH=$toolkit/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

    # With no driver, the stub lets a CUDA binary start, and candle's kernels are built for Ampere and later.
    # The stub must never shadow a real driver.
    if ! command -v nvidia-smi >/dev/null; then
        LD_LIBRARY_PATH=${stub%/*}:$LD_LIBRARY_PATH
        export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-80}
    fi
}

sgr_use_cuda
