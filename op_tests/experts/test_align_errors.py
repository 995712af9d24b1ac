"""A bad argument of `moe_align`, `moe_align_block_size` or `moe_sum` is named, before anything is written."""

import pytest
import torch
from adapter_support import vllm_align_outputs
from support import poisoned, randn

from aiter_lite import jit, moe_align, moe_sum
from aiter_lite.compat import vllm
from aiter_lite.core import dispatch

I32 = torch.int32
ID_DTYPES = "torch.int32, torch.uint32 or torch.int64"
VLLM_OUTPUTS = ("sorted_token_ids", "experts_ids", "num_tokens_post_pad")


def routes(device):
    topk_ids = torch.arange(6, dtype=I32, device=device).view(3, 2)
    return {"topk_ids": topk_ids, "expert_map": torch.arange(8, dtype=I32, device=device)}


def align_arguments(device):
    out = tuple(poisoned(size, dtype=I32, device=device) for size in (32, 8, 1))
    return routes(device) | {"num_experts": 8, "block_size": 4, "out": out}, out


def positions_arguments(device):
    out = tuple(poisoned(*shape, dtype=I32, device=device) for shape in ([32], [8], [1], [3, 2], [9]))
    return routes(device) | {"num_experts": 8, "block_size": 4, "out": out, "return_positions": True}, out


def vllm_arguments(device):
    given = routes(device) | {"num_experts": 8, "block_size": 4}
    outputs = dict(zip(VLLM_OUTPUTS, vllm_align_outputs(given["topk_ids"], 8, 4), strict=True))
    outputs["scatter_idx"] = poisoned(6, 1, dtype=I32, device=device)
    return given | outputs, outputs.values()


def sum_arguments(device):
    output = poisoned(3, 10, dtype=torch.float32, device=device)
    return routes(device) | {"input": randn(3, 2, 10, device=device), "output": output}, [output]


def combine_arguments(device):
    given, outputs = sum_arguments(device)
    options = {"weights": randn(3, 2, device=device), "addend": randn(3, 10, device=device)}
    return given | options | {"input": randn(7, 10, device=device), "positions": given["topk_ids"].clone()}, outputs


def spoiled(name, spoil):
    return lambda given: {name: spoil(given[name])}


def each(cases):
    return pytest.mark.parametrize(("name", "spoil", "exception", "message"), cases, ids=[case[3] for case in cases])


# An argument, how to spoil its good value, and the error.
BAD_ROUTES = [
    ("topk_ids", lambda i: i.tolist(), TypeError, "topk_ids must be a torch.Tensor, got list"),
    ("topk_ids", lambda i: i.to_sparse(), TypeError, "topk_ids must be a dense tensor, got torch.sparse_coo"),
    ("topk_ids", lambda i: i.float(), TypeError, f"topk_ids must have dtype {ID_DTYPES}, got torch.float32"),
    ("topk_ids", lambda i: i.short(), TypeError, f"topk_ids must have dtype {ID_DTYPES}, got torch.int16"),
    ("expert_map", lambda m: m.cpu().numpy(), TypeError, "expert_map must be a torch.Tensor, got ndarray"),
    ("expert_map", lambda m: m > 0, TypeError, f"expert_map must have dtype {ID_DTYPES}, got torch.bool"),
    ("expert_map", lambda m: m[None], ValueError, "expert_map must have shape [8], an id for each expert, got [1, 8]"),
    ("expert_map", lambda m: m.to("meta"), ValueError, "expert_map must be on the device of"),
]
BAD_ALIGNS = [
    *BAD_ROUTES,
    ("topk_ids", lambda i: i[0, 0], ValueError, "topk_ids must have at least one dimension, got shape []"),
    ("topk_ids", lambda i: i.to("meta"), ValueError, "topk_ids must be on the CPU or a GPU, got meta"),
    ("topk_ids", lambda i: i[:1].expand(2**30, 2), ValueError, "int32 can number, got shape [1073741824, 2] and 8 * 3"),
    ("expert_map", lambda m: m[:7], ValueError, "expert_map must have shape [8], an id for each expert, got [7]"),
    ("num_experts", lambda _: 0, ValueError, "num_experts must be from 1 to 65536, got 0"),
    ("num_experts", lambda _: 65537, ValueError, "num_experts must be from 1 to 65536, got 65537"),
    ("num_experts", float, TypeError, "num_experts must be an integer, got float"),
    ("block_size", lambda _: 0, ValueError, "block_size must be from 1 to 2147483647, got 0"),
    ("block_size", lambda _: 2**29, ValueError, "(block_size - 1) of padding must fit 2147483647 places"),
    ("block_size", bool, TypeError, "block_size must be an integer, got bool"),
    ("block_size", torch.tensor, TypeError, "block_size must be an integer, got Tensor"),
]
BAD_OUTPUTS = [
    (lambda o: o.tolist(), TypeError, "must be a torch.Tensor, got list"),
    (lambda o: o.long(), TypeError, "must have dtype torch.int32, got torch.int64"),
    (lambda o: o.to("meta"), ValueError, "must be on the device of topk_ids"),
]


def strided(tensor):
    return tensor.repeat_interleave(2)[::2]


def in_place(place, spoil):
    return lambda out: [spoil(part) if number == place else part for number, part in enumerate(out)]


@each(
    [
        *BAD_ALIGNS,
        *[
            ("out", in_place(place, spoil), exception, f"out[{place}] {message}")
            for place in range(3)
            for spoil, exception, message in BAD_OUTPUTS
        ],
        ("out", lambda o: o[0], TypeError, "out must be a (sorted_token_ids, expert_ids, num_tokens_post_pad) tuple"),
        ("out", lambda o: o[:2], TypeError, "num_tokens_post_pad) tuple, got tuple of length 2"),
        ("out", in_place(0, lambda o: o[:23]), ValueError, "out[0] must have from 24 to 2^31 - 1 elements, got [23]"),
        ("out", in_place(1, lambda o: o[:5]), ValueError, "out[1] must have from 6 to 2^31 - 1 elements, got [5]"),
        ("out", in_place(2, lambda o: o[:0]), ValueError, "out[2] must have shape [1], got [0]"),
        ("out", in_place(2, lambda o: None), TypeError, "out[2] must be a torch.Tensor, got NoneType"),
        ("out", in_place(0, strided), ValueError, "out[0] must be contiguous, got strides (2,)"),
        ("out", lambda o: (o[0], o[0][:8], o[2]), ValueError, "out[0] must have memory of its own, got that of out[1]"),
    ]
)
def test_moe_align(assert_refused, name, spoil, exception, message):
    assert_refused(moe_align, align_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        *BAD_ALIGNS,
        *[
            (name, spoil, exception, f"{name} {message}")
            for name in (*VLLM_OUTPUTS, "scatter_idx")
            for spoil, exception, message in BAD_OUTPUTS
        ],
        ("sorted_token_ids", lambda o: o[1:], ValueError, "sorted_token_ids must have from 24 to 2^31 - 1 elements"),
        ("experts_ids", lambda o: o[1:], ValueError, "experts_ids must have from 6 to 2^31 - 1 elements, got [5]"),
        ("experts_ids", strided, ValueError, "experts_ids must be contiguous, got strides (2,)"),
        ("num_tokens_post_pad", lambda o: o.repeat(2), ValueError, "num_tokens_post_pad must have shape [1], got [2]"),
        ("scatter_idx", lambda o: o[1:], ValueError, "scatter_idx must have shape [6], got [5, 1]"),
        ("scatter_idx", strided, ValueError, "scatter_idx must be contiguous, got strides (2,)"),
    ]
)
def test_moe_align_block_size(assert_refused, name, spoil, exception, message):
    assert_refused(vllm.moe_align_block_size, vllm_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        *BAD_ROUTES,
        ("input", lambda x: None, TypeError, "input must be a torch.Tensor, got NoneType"),
        ("input", lambda x: x.double(), TypeError, "input must have dtype torch.float32, torch.float16 or"),
        ("input", lambda x: x[0, 0], ValueError, "input must have shape [..., k, H] with k up to 65536, got [10]"),
        ("input", lambda x: x[:, :1].expand(3, 65537, 10), ValueError, "k up to 65536, got [3, 65537, 10]"),
        ("input", lambda x: x.to("meta"), ValueError, "input must be on the CPU or a GPU, got meta"),
        ("input", lambda x: torch.complex(x, x).conj().imag, TypeError, "input must hold its own values"),
        ("output", lambda o: o.tolist(), TypeError, "output must be a torch.Tensor, got list"),
        ("output", lambda o: o.half(), TypeError, "must have the dtype of input, torch.float32, got torch.float16"),
        ("output", lambda o: o[:2], ValueError, "output must have shape [3, 10], a row for each row of input"),
        ("output", lambda o: o[:, :9], ValueError, "of input [3, 2, 10], got [3, 9]"),
        ("output", lambda o: o[:1].expand(3, 10), ValueError, "output must have contiguous rows that do not overlap"),
        ("output", lambda o: o.view(10, 3).T, ValueError, "rows that do not overlap, got strides (1, 3)"),
        ("output", lambda o: o.to("meta"), ValueError, "output must be on the device of input"),
        ("topk_ids", lambda i: None, ValueError, "topk_ids must be passed with expert_map, got None"),
        ("topk_ids", lambda i: i.T, ValueError, "topk_ids must have shape [3, 2], a row for each row of input"),
        ("topk_ids", lambda i: i.to("meta"), ValueError, "topk_ids must be on the device of input"),
        ("expert_map", lambda m: m[0], ValueError, "expert_map must have at least one dimension, got shape []"),
        ("expert_map", lambda m: m[:0], ValueError, "the length of expert_map must be from 1 to 65536, got 0"),
    ]
)
def test_moe_sum(assert_refused, name, spoil, exception, message):
    assert_refused(moe_sum, sum_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        *[
            ("out", in_place(place, spoil), exception, f"out[{place}] {message}")
            for place in (3, 4)
            for spoil, exception, message in BAD_OUTPUTS
        ],
        ("out", lambda o: o[:3], TypeError, "positions, expert_starts) tuple, got tuple of length 3"),
        ("out", in_place(3, lambda o: None), TypeError, "out[3] must be a torch.Tensor, got NoneType"),
        ("out", in_place(3, lambda o: o[:2]), ValueError, "out[3] must have shape [6], got [2, 2]"),
        ("out", in_place(3, lambda o: o.view(2, 3).T), ValueError, "out[3] must be contiguous, got strides (1, 3)"),
        ("out", in_place(4, lambda o: o[:8]), ValueError, "out[4] must have shape [9], got [8]"),
        ("out", lambda o: (*o[:4], o[0][:9]), ValueError, "must have memory of its own, got that of out["),
        ("out", lambda o: (*o[:3], o[4][:6], o[4]), ValueError, "must have memory of its own, got that of out["),
        ("return_positions", lambda _: "yes", TypeError, "return_positions must be True or False, got 'yes'"),
        ("return_positions", lambda _: False, TypeError, "num_tokens_post_pad) tuple, got tuple of length 5"),
    ]
)
def test_moe_align_with_positions(assert_refused, name, spoil, exception, message):
    assert_refused(moe_align, positions_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        *[
            case
            for name in ("weights", "positions", "addend")
            for case in [
                (name, lambda x: x.tolist(), TypeError, f"{name} must be a torch.Tensor, got list"),
                (name, lambda x: x.double(), TypeError, f"{name} must have dtype torch."),
                (name, lambda x: x.to("meta"), ValueError, f"{name} must be on the device of input"),
            ]
        ],
        ("input", lambda x: x[None], ValueError, "with positions, input must have shape [N, H]"),
        ("input", lambda x: x[:1].expand(2**31, 10), ValueError, "with N below 2^31, got [2147483648, 10]"),
        ("positions", lambda p: p[0, 0], ValueError, "positions must have at least one dimension, got shape []"),
        ("positions", lambda p: p[:, :1].expand(3, 65537), ValueError, "k up to 65536, got [3, 65537]"),
        ("positions", lambda p: p[:2], ValueError, "output must have shape [2, 10], a row for each row of positions"),
        ("topk_ids", lambda i: i[:, :1], ValueError, "topk_ids must have shape [3, 2], a row for each row of pos"),
        ("weights", lambda w: w.T, ValueError, "weights must have shape [3, 2], a row for each row of positions"),
        ("addend", lambda a: a[0], ValueError, "addend must have shape [3, 10], a row for each row of positions"),
    ]
)
def test_moe_sum_with_options(assert_refused, name, spoil, exception, message):
    assert_refused(moe_sum, combine_arguments, spoiled(name, spoil), exception, message)


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("weights", lambda output: output[:, :2]),
        ("positions", lambda output: output.view(I32)[:, 8:]),
        ("addend", lambda output: output[:1].expand(3, 10)),
        ("addend", lambda output: output.view(10, 3).T),
        ("addend", lambda output: output.view(torch.float16)[:, ::2]),
    ],
    ids=["weights", "positions", "one row", "transposed", "halves"],
)
def test_only_an_addend_that_is_the_output_itself_may_lie_in_it(assert_refused, name, view):
    message = f"output must have memory of its own, got that of {name}"
    assert_refused(moe_sum, combine_arguments, lambda given: {name: view(given["output"])}, ValueError, message)


def test_the_dtypes_of_a_sum(assert_refused):
    def halves(given):
        return {"input": given["input"].half(), "output": given["output"].bfloat16()}

    message = "output must have the dtype of input, torch.float16, or torch.float32, got torch.bfloat16"
    assert_refused(moe_sum, sum_arguments, halves, TypeError, message)


def test_vllms_sum_needs_its_output(assert_refused):
    message = "output must be a torch.Tensor, got NoneType"
    assert_refused(vllm.moe_sum, sum_arguments, lambda _: {"output": None}, TypeError, message)


def test_an_output_is_no_input(assert_refused):
    message = "scatter_idx must have memory of its own, got that of topk_ids"
    assert_refused(
        vllm.moe_align_block_size, vllm_arguments, lambda given: {"scatter_idx": given["topk_ids"]}, ValueError, message
    )
    message = "output must have memory of its own, got that of input"
    assert_refused(moe_sum, sum_arguments, lambda given: {"output": given["input"][:, 0]}, ValueError, message)


def test_a_new_size_or_id_type_compiles_nothing(device, monkeypatch):
    requested, load = [], jit.load
    monkeypatch.setattr(dispatch, "loaded", {})
    monkeypatch.setattr(jit, "load", lambda spec: requested.append(spec.label) or load(spec))
    for tokens, k, experts, block_size, dtype in [
        (1, 1, 256, 1, I32),
        (70, 8, 256, 64, torch.int64),
        (9000, 3, 256, 7, I32),
    ]:
        topk_ids = torch.zeros(tokens, k, dtype=dtype, device=device)
        slots, output = (torch.zeros(tokens, *shape, device=device) for shape in ((k, block_size), (block_size,)))
        for expert_map in (None, torch.arange(experts, dtype=dtype, device=device)):
            moe_align(topk_ids, experts, block_size, expert_map=expert_map)
            outputs = vllm_align_outputs(topk_ids, experts, block_size)
            vllm.moe_align_block_size(topk_ids, experts, block_size, *outputs, expert_map)
            moe_sum(slots, output, topk_ids, expert_map)
            positions = moe_align(topk_ids, experts, block_size, expert_map=expert_map, return_positions=True)[3]
            moe_sum(output, weights=slots[..., 0].half(), positions=positions, addend=output.bfloat16())
        moe_sum(slots, output)
    assert requested == ["moe_align", "moe_sum-float32"]
