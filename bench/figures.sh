#!/usr/bin/env bash
# Measures everything in docs/performance, and leaves each command's output in a folder.
#
#   bench/figures.sh reference.so cub.so FOLDER
#
# It needs `cargo xtask dist`, that wheel installed beside PyTorch, the engines, FlashInfer, CuPy and
# matplotlib, and ncu. LMCache's compiled modules must have been built for that PyTorch.
set -uo pipefail
reference=$(realpath "${1:?the reference library}") cub=$(realpath "${2:?the CUB library}")
out=$(realpath "${3:?a folder}")
mkdir -p "$out" && cd "$(dirname "$0")/.." || exit
bench=target/dist/kvferry-bench ours=target/dist/libkvferry.so status=0

measure() {
    echo "${SECONDS}s: ${*:2}"
    timeout 900 "${@:2}" > "$out/$1.txt" 2>&1 || { echo "failed: see $out/$1.txt"; status=1; }
}

# The share of its peak that each unit reaches, in the first launch of a matching kernel.
profile() {
    local units=(sm__throughput lts__throughput gpu__dram_throughput sm__pipe_tensor_cycles_active)
    local metrics=$(printf '%s.avg.pct_of_peak_sustained_elapsed,' "${units[@]}")
    measure "ncu-$1" ncu --clock-control none -k "regex:$2" -c 1 --metrics "${metrics%,}" \
        $bench "${@:3}" --iters 1
}

# Five servers fit an H200 together. They have full CUDA graphs, and no torch.compile.
serve() {
    local sizes='"prefill_cudagraph_capture_token_sizes": [1, 2, 4, 8, 16, 24, 32, 80, 144, 288, 544]'
    measure "server-$1" python3 bench/peers/server.py "${@:2}" --at-once 5 --out "$out/$1" -- \
        --compilation-config "{\"mode\": 0, \"cudagraph_mode\": \"FULL\", $sizes}" \
        --kernel-config.enable_jit_warmup=false
}

measure doctor $bench doctor
measure peers $bench peers --reference "$reference" --cub "$cub" --iters 11
measure kv $bench kv --num-blocks 1,4,16,64 --tokens-per-block 16,64 --warmup 1 --iters 7 \
    --backend vectorized,batched,memcpy_async,auto --pattern fc_to_fc,lw_to_fc,scattered
for dim in 128 64; do
    for blocks in 13 128; do
        measure "permute-$dim-$blocks" $bench permute --reference "$reference" \
            --num-blocks $((blocks * 128 / dim)) --head-dim $dim --iters 11
    done
done
measure pitched $bench pitched --warmup 2 --iters 15
measure pitched-sweep $bench pitched --sweep --warmup 1 --iters 7
measure transfer $bench transfer --job offload,fp8,reshard,mla,duplex --iters 3
measure transfer-neighbours $bench transfer --job neighbours --iters 3
measure planning $bench transfer --job planning --iters 201
for script in ranks pools neighbours graph_slowdown by_layer stalls call_cost write cliffs sweep \
    prefill_features ceilings vllm_offload sglang_hicache lmcache_transfers offloaded_cache; do
    measure $script python3 bench/peers/$script.py
done
for model in HuggingFaceTB/SmolLM2-{135,360}M-Instruct openai-community/gpt2 EleutherAI/pythia-160m; do
    measure "quality-${model#*/}" python3 -m kvferry.quality "$model"
done
measure real-kv python3 bench/peers/real_kv.py "$out/kv.pt"
measure packing python3 bench/peers/packing.py "$out/kv.pt"
serve 8b 8b --servers vllm blhnc lossless int8 int4
serve whole-gpu 8b --servers lossless --gpu-tokens 0 --loads reload first_token
serve 70b 70b-tp8 --servers vllm blhnc lossless int8 int4 --loads reload first_token chat \
    --host-tokens 294912 --gpu-tokens 104448 --clients 18
serve soak small --servers vllm lossless int8 int4 --loads soak
measure llama python3 bindings/python/examples/offload_llama.py
measure kvbm-permute $bench permute --reference $ours --num-blocks 32 --iters 11
measure kvbm-copy $bench peers --reference $ours --iters 5
measure attention python3 bench/peers/attention.py --save "$out/attention.json"
measure decode python3 bench/peers/decode.py
measure flashinfer python3 bench/peers/decode.py flashinfer
measure conv-peer python3 bench/peers/conv.py --resnet --grouped --save "$out/conv.json"
measure conv $bench conv
measure report $bench report --peers "$out/attention.json" --peers "$out/conv.json" -o "$out/report.html"

profile pairs pairs kv --model deepseek-v3 --tokens-per-block 1 --num-blocks 4096 --direction d2d \
    --pattern scattered --backend vectorized --warmup 0
profile permute strided permute --num-blocks 26 --head-dim 64
profile attention sm90 attention 2 16 4096 4096 128 --mask none --full-lengths
exit $status
