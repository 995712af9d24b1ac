"""Whole engines with CUDA graphs: each with the plugin, prebuilt and frozen, beside itself without."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import engine_support as support
import pytest
from support import ROOT, needs_gpu, start_python

pytestmark = [pytest.mark.slow, needs_gpu]

# Triton's attention and vLLM's graphs without its compiler ask the least of the installation.
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 32, 128]}
VLLM = {"attention_backend": "TRITON_ATTN", "compilation_config": GRAPHS}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SGLANG = {
    "attention_backend": "triton",
    "sampling_backend": "flashinfer",
    "cuda_graph_config": {"decode": {"bs": [1, 4, 32], "max_bs": 32}, "prefill": {"backend": "disabled"}},
    "mem_fraction_static": 0.99,  # others may take memory meanwhile, and max_total_tokens bounds its own
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    support.save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize(
    ("engine", "options", "steps"),
    [
        ("vllm", VLLM, support.USUAL_STEPS),
        ("vllm", VLLM | {"speculative_config": NGRAM}, support.USUAL_STEPS | {"verification"}),
        ("sglang", SGLANG, support.USUAL_STEPS),
    ],
    ids=["vllm", "vllm-ngram", "sglang"],
)
def test_greedy_texts_and_logprobs_are_the_plain_engines(model, engine, options, steps):
    if not find_spec(engine):
        pytest.skip(f"needs {engine}, and aiter_lite installed beside it")
    switch, command = (
        f"AITER_LITE_{engine.upper()}",
        (ROOT / f"op_tests/{engine}_engine.py", model, json.dumps(options)),
    )
    with ThreadPoolExecutor() as pool:
        without = pool.submit(support.results_of, start_python(*command, **{switch: 0}))
        ours, log = support.results_of(start_python(*command, **{switch: 1}, **support.prebuilt(model)))
        plain, plain_log = without.result()

    assert "aiter_lite serves" not in plain_log
    assert support.served_steps(log) == steps
    for batches in ours.keys() - {"seeded", "accepted"}:
        support.assert_same_up_to_rounding(plain[batches], ours[batches])
    assert ours["seeded"][0] == ours["seeded"][1] != plain["seeded"][0]
    assert bool(ours.get("accepted")) == ("verification" in steps)
