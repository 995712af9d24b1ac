"""Runs engine_support's model and requests in a whole vLLM engine: `vllm_engine.py FOLDER OPTIONS_AS_JSON`."""

import json
import sys

import engine_support as support


def main(folder, options):
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    each, length = options.pop("each", support.EACH), options.pop("new_tokens", support.NEW_TOKENS)
    usual = {"max_model_len": 64, "max_num_seqs": 32, "max_num_batched_tokens": 512, "enable_prefix_caching": False}
    memory = {"kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.02}
    engine = LLM(folder, moe_backend="triton", disable_log_stats=False, **usual | memory | options)

    def parameters(regex=None, temperature=0, **request):
        grammar = regex and StructuredOutputsParams(regex=regex)
        return SamplingParams(
            **request, temperature=temperature, max_tokens=length, logprobs=3, structured_outputs=grammar
        )

    def generate(prompts, requests):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = engine.generate(prompts, [parameters(**request) for request in requests], use_tqdm=False)
        return [described(output.outputs[0]) for output in outputs]

    kinds, prompts = zip(*support.greedy_requests(each), strict=True)
    greedy = generate(prompts, [support.KINDS[kind] for kind in kinds])
    alone = [generate([prompt], [support.KINDS[kind]])[0] for kind, prompt in support.greedy_requests(each)]
    # The batch has one shape, so the model gives the seeded request the same logits.
    neighbours = [{"ignore_eos": True}, {"temperature": 1, "min_tokens": length, "bad_words": ["ab"]}]
    seeded = [generate(prompts[:2], [support.SEEDED | {"seed": -7}, other])[0]["tokens"] for other in neighbours]
    accepted = sum(each.value for each in engine.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")
    support.print_results(
        together=[result | {"kind": kind} for result, kind in zip(greedy, kinds, strict=True)],
        alone=[result | {"kind": kind} for result, kind in zip(alone, kinds, strict=True)],
        seeded=seeded,
        accepted=accepted,
    )


def described(output):
    """Each token's logprob, and then the best three."""
    logprobs = [
        [step[token].logprob, *sorted((each.logprob for each in step.values()), reverse=True)[:3]]
        for token, step in zip(output.token_ids, output.logprobs, strict=True)
    ]
    return {"tokens": list(output.token_ids), "logprobs": logprobs}


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
