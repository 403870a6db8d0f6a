#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark from an unpacked bundle. It installs nothing.
# With --smoke it runs their CPU stand-ins instead, to test the bundle itself.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 USE_HUB_KERNELS=NO
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
# With the grace of `timeout`, this keeps the whole under 9 minutes.
deadline=520

if [[ $* == --smoke ]]; then
    export TRITON_INTERPRET=1 DS_ACCELERATOR=cpu CUDA_VISIBLE_DEVICES=
    cases="not cuda" suite=mirrored ranks=2
elif (($#)); then
    echo "usage: run.sh [--smoke]" >&2
    exit 2
else
    gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit
    if ((gpus == 0)); then
        echo "PyTorch finds no CUDA device" >&2
        exit 1
    fi
    cases=cuda suite=cuda ranks=$((gpus > 1 ? 2 : 1))
fi
"$python" -m zipfile --extract offramp-*.whl site || exit

status=0 summary=
# part NAME SECONDS COMMAND...: one that hangs or fails costs the later ones only its own time.
part() {
    local name=$1 start=$SECONDS verdict="OUT OF TIME"
    local limit=$(($2 < deadline - start ? $2 : deadline - start))
    echo "== $name"
    if ((limit > 0)); then
        timeout --kill-after 10 "$limit" "${@:3}"
        case $? in
        0) verdict=ok ;;
        5) verdict=skipped ;; # pytest found nothing that this machine can run.
        124 | 137) ;;
        *) verdict=FAILED ;;
        esac
    fi
    [[ $verdict == ok || $verdict == skipped ]] || status=1
    summary+=$(printf '\n%-12s %4d s  %s' "$verdict" $((SECONDS - start)) "$name")
}

pytest=(pytest -q -rfEs --tb=short -p no:cacheprovider)
launch=("$python" -m offramp run --no_local_rank --module)

# First what no simulated card can show.
part "Triton and cuDNN" 70 "$python" -m "${pytest[@]}" tests/on_gpu_{triton,recurrent}.py -k "$cases"
part Trainer 70 "${launch[@]}" --num_gpus 1 "${pytest[@]}" tests/on_gpu_trainer.py -k "$cases"
part "NCCL in a group of $ranks" 50 \
    "${launch[@]}" --num_gpus "$ranks" "${pytest[@]}" --noconftest tests/on_gpu_nccl.py -k "$cases"
# cuBLAS's usual workspaces would take much of the 96 MiB that these allow themselves.
part "A model larger than the card" 90 env CUBLAS_WORKSPACE_CONFIG=:16:8 CUBLASLT_WORKSPACE_SIZE=128 \
    "$python" -m "${pytest[@]}" tests/on_card_*.py
part "TRL on such a card" 60 env CUBLAS_WORKSPACE_CONFIG=:16:8 CUBLASLT_WORKSPACE_SIZE=128 \
    "${launch[@]}" --num_gpus 1 "${pytest[@]}" tests/on_gpu_trl.py
part "A Llama of 1.1B" 170 "$python" llama.py "$@"
part "The suite's $suite cases" "$deadline" "$python" -m "${pytest[@]}" tests -k "$suite"
echo "$summary"
exit $status
