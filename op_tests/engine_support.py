"""A small random MoE for whole engines, and what it is asked."""

import itertools
import json
import operator
import random
import re
import string

import torch

VOCABULARY, NEW_TOKENS, EACH = 4096, 24, 6
PAIRS = list(itertools.product(string.digits + string.ascii_letters, repeat=2))[: VOCABULARY - 257]
USUAL_STEPS = {"gate", "routing", "align", "sum", "sampler", "logprobs"}
FAVOURED = {300: 9.0, 301: 9.0, 302: 8.5, 7: -100.0}  # so few that n-grams repeat
# In vLLM's words, but for the grammar. All are greedy.
KINDS = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.7},
    "bias": {"logit_bias": FAVOURED},
    "bias and penalties": {"logit_bias": FAVOURED, "frequency_penalty": 0.25, "repetition_penalty": 1.1},
    "grammar": {"regex": "[0-9]{60}", "presence_penalty": 0.3},
}
SEEDED = {"temperature": 0.9, "top_k": 200, "top_p": 0.95, "repetition_penalty": 1.2, "logit_bias": {300: 2.0}}


def words():
    from tokenizers.pre_tokenizers import ByteLevel

    return ["<end>", *sorted(ByteLevel.alphabet()), *map("".join, PAIRS)]


def save_model(folder, dtype=torch.float16, width=512, experts=64):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words())}, PAIRS))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)

    sizes = {"hidden_size": width, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    moe = {"num_experts": experts, "num_experts_per_tok": experts // 8, "moe_intermediate_size": width // 4}
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, norm_topk_prob=True, eos_token_id=0, **sizes, **moe
    )
    config.initializer_range = width**-0.5
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config)
    model.lm_head.weight.data *= 2
    model.to(dtype).save_pretrained(folder)
    return model


def prompts(count):
    numbers = random.Random(0)
    return [[numbers.randrange(1, VOCABULARY) for _ in range(numbers.randrange(3, 12))] for _ in range(count)]


def greedy_requests(each=EACH):
    kinds = [kind for kind in KINDS for _ in range(each)]
    return list(zip(kinds, prompts(len(kinds)), strict=True))


def print_results(**results):
    print("RESULTS", json.dumps(results), flush=True)


def results_of(process):
    """What the engine printed with `print_results`, and its log."""
    stdout, stderr = process.communicate(timeout=900)
    assert process.returncode == 0, stdout[-3000:] + stderr[-6000:]
    return json.loads(stdout.partition("RESULTS")[2].splitlines()[0]), stdout + stderr


def assert_same_up_to_rounding(plain, ours):
    """A near tie may part two texts for good, or swap a token's last expert. So most must agree, and of every kind."""
    errors, same = [], dict.fromkeys(KINDS, 0)
    for theirs, got in zip(plain, ours, strict=True):
        same[got["kind"]] += theirs["tokens"] == got["tokens"]
        for step, (expected, token) in enumerate(zip(theirs["tokens"], got["tokens"], strict=False)):
            if expected != token:
                break
            errors += [abs(a - b) for a, b in zip(theirs["logprobs"][step], got["logprobs"][step], strict=True)]
    print("same texts:", same, "logprob errors:", torch.tensor(errors or [0.0]).quantile(torch.tensor([0.5, 0.99, 1])))
    assert min(same.values()) >= 2 / 3 * len(ours) / len(KINDS)
    assert not ours[0]["logprobs"][0] or torch.tensor(errors).quantile(0.99) < 0.03


def assert_greedy_in_transformers(model, results, order):
    """Each token is the best of the edited logits. vLLM's logprobs are from before the bias and penalties."""
    for (kind, prompt), result in zip(greedy_requests(len(results) // len(KINDS)), results, strict=True):
        tokens, request = result["tokens"], KINDS[kind]
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach().double()
        if "regex" in request:
            logits[:, [not (word.isascii() and word.isdigit()) for word in words()]] = -torch.inf
        for step, (row, token) in enumerate(zip(logits, tokens, strict=True)):
            own = edited(row, request, prompt, tokens[:step], order)
            assert own[token] > own.max() - 1e-3, (kind, step)
            logprobs = (row if order == "vllm" else own).log_softmax(0)
            expected = [logprobs[token].item(), *logprobs.topk(3).values.tolist()]
            assert not (got := result["logprobs"][step]) or max(map(abs, map(operator.sub, got, expected))) < 1e-3


def edited(row, request, prompt, output, order):
    """One row after a request's bias and penalties, as each engine defines them."""
    counts, bias = torch.tensor(output, dtype=torch.int64).bincount(minlength=len(row)), torch.zeros_like(row)
    for token, value in request.get("logit_bias", {}).items():
        bias[token] = value
    penalty = request.get("frequency_penalty", 0) * counts + request.get("presence_penalty", 0) * (counts > 0)
    seen, factor = counts > 0, request.get("repetition_penalty", 1)
    if order == "vllm":
        seen[prompt] = True
    before, after = (bias, -penalty) if order == "vllm" else (-penalty, bias)
    row = row + before
    return torch.where(seen, torch.where(row > 0, row / factor, row * factor), row) + after


def served_steps(log):
    """From the line at start-up, and any later ones. Nothing may have been refused."""
    assert not [line for line in log.splitlines() if any(f"aiter_lite {word}" in line for word in ("leaves", "passes"))]
    return set(", ".join(re.findall(r"aiter_lite serves ([a-z, ]+?)(?: too|\.|$)", log, re.MULTILINE)).split(", "))


def prebuilt(folder):
    """The variables for a run that may only load what `prebuild --config` made."""
    from support import output_of, start_python  # which starts CUDA, and an engine must be able to fork

    output_of(start_python("-m", "aiter_lite", "prebuild", "--config", folder, "--cache", folder / "modules"))
    return {"AITER_LITE_PREBUILT": folder / "modules", "AITER_LITE_CACHE": folder / "empty", "AITER_LITE_NO_JIT": 1}
