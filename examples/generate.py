"""Generates text with a Granite MoE model, with its own routers and patched, and compares the tokens and the time.

The texts can differ. In bfloat16 experts often have equal logits: torch.topk picks any of them, and aiter_lite the
lowest id. On a GPU the logits are also summed in another order. So every routing decision is compared with
transformers' on the same input. The exit code is 1 if one differs by more than a tie or rounding, or if there is no
router to patch.
"""

import argparse
import statistics
import sys
import time
from collections import Counter

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeTopKRouter

from aiter_lite.integrations.transformers import patch, unpatch


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="In two sentences, what is a mixture-of-experts model?")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if min(options.tokens, options.repeats) < 1:
        parser.error("--tokens and --repeats must be at least 1")
    return options


def compare_routing(got: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> list[str]:
    """A verdict for each token."""
    if not got[0].is_floating_point():  # older releases of transformers return the ids first
        got, expected = got[::-1], expected[::-1]
    (logits, weights, ids), (own_logits, own_weights, own_ids) = got, expected
    rounding = max(torch.finfo(weights.dtype).eps, 2e-5)
    close = (logits - own_logits).abs() <= rounding * own_logits.abs().amax(1, keepdim=True)
    moved = (logits != own_logits).any(1, keepdim=True)
    best = logits.topk(ids.shape[1]).values
    due = torch.where(moved, best.softmax(1).type_as(weights), own_weights)  # Granite's weights for these logits
    right = close.all(1, keepdim=True) & (logits.gather(1, ids) == best) & weights.isclose(due, rounding)
    checks = {
        "wrong": ~right,
        "other picks, from logits rounded otherwise": moved & (ids != own_ids),
        "the same picks, from logits rounded otherwise": moved,
        "another expert with an equal logit": ids.sort().values != own_ids.sort().values,
        "equal logits in another order": ids != own_ids,
        "a weight rounded otherwise": weights != own_weights,
        "identical": right,
    }
    first = torch.stack([check.any(1) for check in checks.values()]).int().argmax(0)
    return [list(checks)[index] for index in first.tolist()]


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would swamp the times
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(options.device)

    def generate() -> list[int]:
        output = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        return output[0, prompt["input_ids"].shape[1] :].tolist()

    routers = [module for module in model.modules() if isinstance(module, GraniteMoeTopKRouter)]
    if not routers or not (count := patch(model)):
        print(f"{options.model} has no Granite MoE router to patch", file=sys.stderr)
        return 1
    print(f"Patched {count} routers, in {options.dtype} on {options.device}")

    verdicts: Counter[str] = Counter()

    def audit(router: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        verdicts.update(compare_routing(outputs, GraniteMoeTopKRouter.forward(router, *inputs)))

    hooks = [router.register_forward_hook(audit) for router in routers]
    generate()  # this also builds the kernel, before anything is timed
    for hook in hooks:
        hook.remove()

    tokens: dict[str, list[int]] = {}
    speeds: dict[str, list[float]] = {"unpatched": [], "patched": []}
    for _ in range(options.repeats):
        for name, switch in (("unpatched", unpatch), ("patched", patch)):
            switch(model)
            start = time.perf_counter()
            tokens[name] = generate()
            speeds[name].append(len(tokens[name]) / (time.perf_counter() - start))
    for name, runs in speeds.items():
        print(f"\n{name}: {statistics.median(runs):.2f} tokens/s, prompt included ({min(runs):.2f} to {max(runs):.2f})")
        print(tokenizer.decode(tokens[name], skip_special_tokens=True, clean_up_tokenization_spaces=False))

    if tokens["unpatched"] == tokens["patched"]:
        print(f"\nAll {len(tokens['patched'])} tokens are the same.")
    else:
        same = [ours == theirs for ours, theirs in zip(*tokens.values(), strict=False)].index(False)
        print(f"\nThe texts differ after {same} tokens.")
    print(f"Of {verdicts.total()} routing decisions, against transformers' on the same input:")
    for verdict, count in verdicts.most_common():
        print(f"{count:8} {verdict}")
    return int("wrong" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
