aiter-lite prebuild --model qwen3 --cache modules    # for another machine, add --arch sm_90
export AITER_LITE_PREBUILT=$PWD/modules AITER_LITE_NO_JIT=1
aiter-lite prebuild --model qwen3 --check            # exits with 1 if a call would miss

aiter-lite prebuild --op topk_sigmoid --dtype fp16,bf16 --num-experts 128 --topk 1,8 --cache modules

AITER_LITE_NO_JIT=0 AITER_LITE_RECORD=used.jsonl python -c "import aiter_lite, torch; aiter_lite.topk(torch.ones(9).half(), 2)"
aiter-lite prebuild --manifest used.jsonl --cache modules

aiter-lite info
aiter-lite list
aiter-lite explain --op topk_softmax --dtype bf16 --num-experts 128 --topk 8 --renormalize --arch sm_90
aiter-lite clean --stale --cache modules
