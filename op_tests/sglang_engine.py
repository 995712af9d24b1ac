"""Runs engine_support's model and requests in a whole SGLang engine: `sglang_engine.py FOLDER OPTIONS_AS_JSON`."""

import json
import sys

import engine_support as support


def main(folder, options):
    import sglang

    usual = {"context_length": 64, "max_running_requests": 32, "max_total_tokens": 4096, "disable_radix_cache": True}
    engine = sglang.Engine(model_path=folder, moe_runner_backend="triton", log_level="info", **usual | options)

    def parameters(logit_bias=None, temperature=0, **request):
        bias = logit_bias and {str(token): value for token, value in logit_bias.items()}
        return request | {"temperature": temperature, "logit_bias": bias, "max_new_tokens": support.NEW_TOKENS}

    def generate(prompts, requests, logprobs):
        wanted = {"return_logprob": logprobs, "top_logprobs_num": 3 * logprobs}
        given = [parameters(**request) for request in requests]
        return list(map(described, engine.generate(input_ids=list(prompts), sampling_params=given, **wanted)))

    def greedy(logprobs):
        results = generate(prompts, [support.KINDS[kind] for kind in kinds], logprobs)
        return [result | {"kind": kind} for result, kind in zip(results, kinds, strict=True)]

    kinds, prompts = zip(*support.greedy_requests(), strict=True)
    # Without logprobs the penalties are ours too.
    together, without_logprobs = greedy(logprobs=True), greedy(logprobs=False)
    alone = [
        generate([prompt], [support.KINDS[kind]], logprobs=True)[0] | {"kind": kind}
        for kind, prompt in support.greedy_requests()
    ]
    neighbours = [{"ignore_eos": True}, {"temperature": 1, "min_new_tokens": support.NEW_TOKENS}]
    seeded = [
        generate(prompts[:2], [support.SEEDED | {"sampling_seed": 7}, other], logprobs=bool(number))[0]["tokens"]
        for number, other in enumerate(neighbours)
    ]
    support.print_results(together=together, without_logprobs=without_logprobs, alone=alone, seeded=seeded)
    engine.shutdown()


def described(output):
    """Each token's logprob, and then the best three."""
    facts, tokens = output["meta_info"], output["output_ids"]
    steps = zip(facts.get("output_token_logprobs", ()), facts.get("output_top_logprobs", ()), strict=True)
    logprobs = [[own[0], *(each[0] for each in best)] for own, best in steps]
    return {"tokens": tokens, "logprobs": logprobs or [[]] * len(tokens)}


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
