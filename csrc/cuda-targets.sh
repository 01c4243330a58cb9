# Usage: sh cuda-targets.sh NVCC LIST NO_GPU_LIST
# Prints nvcc's -gencode flags for a list in the format of TORCH_CUDA_ARCH_LIST. An empty LIST stands
# for this machine's GPUs. Architectures that cannot be built are left out, with a note, and if none
# remains NO_GPU_LIST is used. If no build is possible, it prints no flags.
set -eu
nvcc=$1 list=$2 no_gpu_list=$3
oldest=70 # Volta: the kernels match values within a warp, and take 32 KB of parameters

say() {
    echo "scatterops: $*" >&2
}

release=$($nvcc --version | sed -n 's/.*release \([0-9]*\)\.\([0-9]*\).*/\1 \2/p')
if ! echo "$release" | awk '{ exit $1 * 100 + $2 < 1201 }'; then
    say "the kernels need the nvcc of CUDA 12.1 or later, and $nvcc is not that"
    exit 1
fi
known=$($nvcc --list-gpu-code | sed 's/sm_//' | sort -n | xargs)

# Turns "Ampere;9.0a" into "80 86+PTX 90". The kernels use nothing that a suffix would allow.
numbers() {
    for name in $(echo "$1" | tr ';,' '  '); do
        case $name in
        Kepler | Kepler+Tesla) echo 35 ;;
        Maxwell | Maxwell+Tegra) echo 50 ;;
        Pascal) echo 60 ;;
        Volta) echo 70+PTX ;;
        Volta+Tegra) echo 72 ;;
        Turing) echo 75+PTX ;;
        Ampere) echo 80 86+PTX ;;
        Ampere+Tegra) echo 87 ;;
        Ada) echo 89+PTX ;;
        Hopper) echo 90+PTX ;;
        Blackwell) echo 100 103 120 121+PTX ;;
        Blackwell+Tegra) echo 110 ;;
        *) echo "$name" | sed -En 's/^([0-9]+)\.?([0-9])[af]?(\+PTX)?$/\1\2\3/p' | grep . || {
            say "TORCH_CUDA_ARCH_LIST holds $name, but needs entries like 8.0, 9.0+PTX or Ampere"
            exit 1
        } ;;
        esac
    done
}

flags() {
    for target in "$@"; do
        number=${target%+PTX}
        if [ "$number" -lt $oldest ]; then
            say "leaving out sm_$number, as the kernels need sm_$oldest or later"
        elif echo "$known" | grep -qw "$number"; then
            echo "-gencode=arch=compute_$number,code=sm_$number"
            [ "$target" = "$number" ] || echo "-gencode=arch=compute_$number,code=compute_$number"
        elif [ "$number" -lt "${known%% *}" ]; then
            say "leaving out sm_$number, which needs the nvcc of CUDA 12"
        else
            below=$(echo "$known" | tr ' ' '\n' | awk "\$1 < $number" | tail -n 1)
            say "this nvcc does not know sm_$number, which gets the PTX of sm_$below instead"
            echo "-gencode=arch=compute_$below,code=compute_$below"
        fi
    done | sort -u | xargs
}

if [ -z "$list" ]; then
    list=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | grep -E '^[0-9.]+$' || true)
fi
wanted=$(numbers "$list")
chosen=$(flags $wanted)
if [ -z "$chosen" ]; then
    say "found no GPU to build for, so building for $no_gpu_list; TORCH_CUDA_ARCH_LIST chooses others"
    chosen=$(flags $(numbers "$no_gpu_list"))
fi
echo "$chosen"
