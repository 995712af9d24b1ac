"""aiter_lite.distributed.sample on 2 and 4 gloo processes, against `sample` on the whole rows."""

import math

import foreign_device
import pytest
import torch
import torch.distributed as dist
from distributed_support import Ranks, assert_as_unsharded, observed, split
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, INF, NAN, randint, randn, refuses
from vocab_support import (
    FILTERS,
    ORDERS,
    assert_follows,
    assert_identical,
    framed,
    hard_rows,
    map_tensors,
    random_edits,
)

import aiter_lite
import aiter_lite.distributed
from aiter_lite import LogitBias, Penalties
from aiter_lite.ops.sampling.reference import Distribution

# One way through each kind of exchange.
EXCHANGES = [{"top_k": 7, "top_p": 0.9}, {"top_k": 7, "raw_logprobs": True}, {"temperature": 0}, {"top_p": 0.9}]


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    with Ranks(1, "gloo", tmp_path_factory.mktemp("ranks") / "store") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with Ranks(2, "gloo", tmp_path_factory.mktemp("ranks") / "store") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Ranks(4, "gloo", tmp_path_factory.mktemp("ranks") / "store") as ranks:
        yield ranks


@pytest.fixture(params=["two", "four"])
def ranks(request):
    return request.getfixturevalue(request.param)


def even(ranks, vocab):
    return [math.ceil(vocab / ranks.size)] * ranks.size


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hard_rows_give_the_bits_of_the_whole_row(ranks, device, dtype):
    logits = hard_rows(4501, dtype, device)
    sizes = {2: [3000, 1501], 4: [1300, 40, 2100, 1061]}[ranks.size]
    for offset, filters in enumerate(FILTERS):
        ranks.check(logits, sizes, seed=5, offset=offset, temperature=(1.0, 0.6, 30.0)[offset % 3], **filters)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_raw_logprobs_of_hard_rows(ranks, device, dtype):
    logits = hard_rows(1001, dtype, device)
    for options in [{"top_k": 30}, {"top_k": 600, "temperature": 3e38}, {"temperature": 0}, {"min_p": 0.1}]:
        ranks.check(logits, even(ranks, 1001), vocab_size=1001, seed=1, raw_logprobs=True, **options)


def test_raw_logprobs_at_the_ends_of_float32(two, device):
    logits = torch.tensor([[3e38, 3e38, 3e38, -3e38], [INF, 0, INF, NAN], [-3e38] * 4], device=device).repeat(40, 1)
    padded = torch.nn.functional.pad(logits, (0, 1), value=-INF)  # so that 4 is less than the vocabulary
    _, logprobs = two.check(padded, [2, 3], top_k=4, temperature=3e38, seed=0, raw_logprobs=True).result
    assert logprobs[::3].max().item() == pytest.approx(-math.log(3))
    assert logprobs[::3].min() == torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("sizes", "vocab", "padding"),
    [
        ([32, 32, 32, 32], 128, 0),
        ([32, 32, 32, 32], 101, 0),
        ([32, 32, 32, 32], 33, 0),
        ([32, 32, 32, 32], 1, 0),
        ([26, 25, 25, 25], 101, 7),
        ([0, 3, 0, 98], 101, 0),
        ([0, 0, 101, 0], 101, 5),
        ([2, 2, 2, 2], 8, 1),
    ],
    ids=str,
)
def test_uneven_short_empty_and_padded_shards(four, device, sizes, vocab, padding):
    logits = hard_rows(vocab, torch.bfloat16, device)
    for options in EXCHANGES:
        four.check(logits, sizes, padding, vocab_size=vocab, seed=3, **options)


def test_a_last_shard_may_leave_out_its_padding(four):
    logits = randn(5, 101)
    for options in EXCHANGES:
        call = four.sample(logits.chunk(4, -1), shard_sizes=[26] * 4, vocab_size=101, seed=3, **options)
        assert_as_unsharded(call.result, logits, seed=3, **options)


def test_ties_across_shards_go_to_the_lower_token(four, device):
    logits = torch.full((500, 40), -1.0, device=device)
    logits[:, [9, 20, 30, 39]], logits[:, [8, 10, 29]] = 0.0, -0.0
    assert four.check(logits, [10] * 4, top_k=4, seed=0).result[0].unique().tolist() == [8, 9, 10, 20]
    assert four.check(logits, [10] * 4, top_k=6, top_p=0.5, seed=0).result[0].unique().tolist() == [8, 9, 10]
    assert four.check(logits, [10] * 4, temperature=0).result[0].unique().tolist() == [8]


@pytest.mark.parametrize("sizes", [[10, 10, 10, 10], [0, 0, 37, 3]], ids=str)
def test_a_row_with_nothing_above_minus_infinity_gives_token_0(four, device, sizes):
    logits = torch.tensor([[NAN] * 40, [-INF] * 40, [NAN, -INF] * 20, [NAN] * 39 + [-5.0]], device=device)
    for options in EXCHANGES:
        tokens, logprobs = four.check(logits, sizes, padding=2, seed=0, **options).result
        assert (tokens.tolist(), logprobs.tolist()) == ([0, 0, 0, 39], [-INF, -INF, -INF, 0.0])


@pytest.mark.parametrize("max_top_k", [None, 1, 50, 2**40])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_options_for_each_row(four, device, max_top_k, integers):
    def cycle(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=device).repeat(140)[:140]

    options = {
        "temperature": cycle(1.0, 0.0, 9.0, NAN, -1.0, dtype=torch.float64),
        "top_k": cycle(1, 50, 51, 0, -1, 2**30, 7, dtype=integers),
        "top_p": cycle(1.0, 0.8, NAN, dtype=torch.bfloat16),
        "min_p": cycle(0.0, 0.1),
        "seed": randint(0, 2**31, 140, device=device).to(integers),
        "offset": cycle(0, 5, 2**30, dtype=integers),
    }
    four.check(randn(140, 300, device=device), [100, 20, 90, 90], max_top_k=max_top_k, **options)


def test_a_single_ranks_candidates_are_still_drawn_best_first(one, device):
    logits = randn(64, 50, device=device)
    for options in [{"top_k": 9}, {"top_k": 49}, {"top_k": torch.arange(64, device=device), "max_top_k": 9}, {}]:
        one.check(logits, [50], seed=1, **options)
    one.check(logits, [50], top_k=9, seed=1, raw_logprobs=True)


@pytest.mark.parametrize("order", ORDERS)
def test_each_order_with_and_without_edits(four, device, order):
    logits, sizes = randn(48, 301, device=device), [100, 21, 90, 120]
    edits, seeds = random_edits(48, 301, device), randint(-(2**63), 2**63 - 1, 48, device=device).view(torch.uint64)
    each_row = {"top_k": randint(-1, 30, 48, device=device), "max_top_k": 6, "top_p": randn(48, device=device).abs()}
    for filters in [{"top_k": 40, "top_p": 0.3, "min_p": 0.1}, each_row, {"temperature": 0}, {"raw_logprobs": True}]:
        for chosen in [{}, edits, *({name: edit} for name, edit in edits.items())]:
            four.check(logits, sizes, 2, vocab_size=301, order=order, seed=seeds, **filters, **chosen)


def test_edits_name_tokens_of_the_whole_vocabulary(two):
    logits = -torch.arange(70.0).expand(2, -1)
    lifted = LogitBias(torch.tensor([[69], [33]]), torch.full((2, 1), 100.0))
    assert two.check(logits, [30, 40], temperature=0, logit_bias=lifted).result[0].tolist() == [69, 33]
    allowed = aiter_lite.pack_tokens(torch.tensor([[45, 68], [29, 30]]), 70)
    assert two.check(logits, [30, 40], top_k=1, seed=0, bitmask=allowed).result[0].tolist() == [45, 29]


def test_a_slot_out_of_range_gives_token_0(two, device):
    logits, slots = randn(6, 50, device=device), torch.tensor([2, -1, 0, 3, 1, 2], device=device)
    by_slot = {"min_p": torch.tensor([0, 0.2, 0.9], device=device), "seed": torch.arange(3, device=device)}
    for options in [*EXCHANGES, {"top_k": by_slot["seed"], "max_top_k": 5}, random_edits(3, 50, device, masks=6)]:
        tokens, logprobs = two.check(logits, [20, 30], slots=slots, **by_slot, **options).result
        assert logprobs.isneginf().tolist() == [False, True, False, True, False, False]
        assert tokens[[1, 3]].tolist() == [0, 0]


def test_options_may_be_none_scalars_or_columns(two, device):
    logits, column = randn(6, 50, device=device), torch.arange(6, device=device)[:, None]
    two.check(logits, [20, 30], top_k=None, top_p=None, min_p=None, seed=2**64 - 1)
    two.check(logits, [20, 30], top_k=column[4, 0], max_top_k=8, temperature=column / 2, seed=2**63, offset=column)
    two.check(logits, [20, 30], top_k=column, max_top_k=3, top_p=column[3, 0] / 4, seed=column)


def test_edits_may_have_the_leading_dimensions_of_the_logits(two, device):
    edits = map_tensors(lambda tensor: tensor.unflatten(0, (2, 3)), random_edits(6, 50, device))
    two.check(randn(2, 3, 50, device=device), [20, 30], top_k=7, seed=1, **edits)


def on_a_device_with_no_kernels(ranks, logits, **options):
    shards = [(shard,) for shard in split(logits, [20, 30])]
    return foreign_device.run(ranks, aiter_lite.distributed.sample, shards, shard_sizes=[20, 30], **options)


def test_a_device_with_no_kernels_draws_the_same_tokens(tmp_path):
    logits, slots = randn(6, 50), torch.tensor([2, -1, 0, 3, 1, 2])
    common = {"slots": slots, "seed": torch.arange(-3, 0).view(torch.uint64), "raw_logprobs": True, "top_k": 7}
    with Ranks(2, "gloo", tmp_path / "store") as ranks:  # torch cannot forget that device
        for options in [common, common | random_edits(3, 50, "cpu", masks=6)]:
            for outcome in on_a_device_with_no_kernels(ranks, logits, **options):
                torch.testing.assert_close(outcome.result, aiter_lite.sample(logits, **options), rtol=4e-6, atol=4e-6)


VALUES = st.sampled_from([0.0, -0.0, 1.0, 1.5, -30.0, INF, -INF, NAN, 3e38, -3e38]) | st.floats(width=32)


@st.composite
def problems(draw):
    sizes = draw(st.lists(st.integers(0, 12), min_size=4, max_size=4).filter(sum))
    vocab = sum(sizes) - draw(st.integers(0, sum(sizes) - 1))
    palette = torch.tensor(draw(st.lists(VALUES, min_size=1, max_size=8)))  # few values, so many ties
    logits = palette[randint(0, len(palette), 9, vocab, seed=draw(st.integers(0, 99)))].to(
        draw(st.sampled_from(DTYPES))
    )
    options = {
        "padding": draw(st.integers(0, 2)),
        "vocab_size": vocab,
        "temperature": draw(st.sampled_from([1.0, 0.0, 0.3, 1e-30, 1e38])),
        "top_k": draw(st.integers(1, vocab) | st.sampled_from([0, -1, 99])),
        "top_p": draw(st.just(1.0) | st.floats(0, 1)),
        "min_p": draw(st.just(0.0) | st.floats(0, 1)),
        "order": draw(st.sampled_from(ORDERS)),
        "seed": draw(st.integers(0, 2**64 - 1)),
        "offset": draw(st.integers(0, 2**63 - 1)),
        "raw_logprobs": draw(st.booleans()),
    }
    if draw(st.booleans()):
        options["top_k"] = torch.tensor(draw(st.lists(st.integers(-1, 20), min_size=9, max_size=9)))
        options["max_top_k"] = draw(st.integers(1, 15) | st.none())
    if draw(st.booleans()):
        options["slots"] = torch.tensor(draw(st.lists(st.integers(-1, 9), min_size=9, max_size=9)))
    if logits.dtype == torch.float32 and draw(st.booleans()):
        options |= random_edits(9, vocab, "cpu")
    return logits, sizes, options


def check_problem(ranks, device, problem):
    logits, sizes, options = problem
    ranks.check(logits.to(device), sizes, **map_tensors(lambda tensor: tensor.to(device), options))


@settings(max_examples=60)
@given(problems())
def test_any_layout_values_and_options(four, device, problem):
    check_problem(four, device, problem)


@pytest.mark.slow
@settings(max_examples=600)
@given(problems())
def test_many_layouts_values_and_options(four, problem):
    check_problem(four, "cpu", problem)


def with_own_generator(shard, default, **options):
    """Also checks that this rank's generator moves as `sample` moves it."""
    generator, twin = (torch.Generator(shard.device).manual_seed(100 + dist.get_rank()) for _ in range(2))
    if default:
        torch.manual_seed(generator.initial_seed())
        return observed(shard, **options)
    call = observed(shard, generator=generator, **options)
    aiter_lite.sample(shard, generator=twin)
    assert torch.equal(generator.get_state(), twin.get_state())
    return call


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize("filters", [{"top_k": 20}, {}], ids=str)
def test_without_a_seed_the_first_ranks_generator_decides(ranks, device, filters, default):
    logits, sizes = randn(64, 100, device=device), even(ranks, 100)
    for seed in (None, -1, torch.arange(64, device=device) % 3 - 1):
        options = {"seed": seed, **filters}
        call = ranks.sample(split(logits, sizes), with_own_generator, default=default, shard_sizes=sizes, **options)
        assert_as_unsharded(call.result, logits, generator=torch.Generator(device).manual_seed(100), **options)


def test_unseeded_calls_draw_afresh_from_the_right_distribution(four, device):
    row = randn(60, device=device)
    shards = split(row.expand(4000, -1), [15] * 4)
    first = four.sample(shards, with_own_generator, default=True, shard_sizes=[15] * 4, top_k=12).result
    second = four.sample(shards, shard_sizes=[15] * 4, top_k=12).result
    assert not torch.equal(first[0], second[0])
    Distribution(row.expand(4000, -1), top_k=12).check_sample(*second)
    assert_follows(torch.cat([first[0], second[0]]), row.where(row >= row.sort().values[-12], -INF).softmax(0))


@pytest.mark.parametrize("vocab", [1000, 151936])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bytes_exchanged(four, vocab, dtype):
    rows, sizes = 3, even(four, vocab)
    shards, candidate = split(randn(rows, vocab, dtype=dtype), sizes), 4 + dtype.itemsize
    per_row = torch.tensor([1, 50, 9])
    for options, payload in [
        ({"top_k": 50, "seed": 1}, rows * 50 * candidate),
        ({"top_k": 50}, rows * 50 * candidate + 8),
        ({"top_k": 50, "seed": 1, "raw_logprobs": True}, rows * (50 * candidate + 4)),
        ({"top_k": per_row, "max_top_k": 64, "seed": 1}, rows * 64 * candidate),
        ({"temperature": 0}, rows * candidate),
        ({"top_k": per_row, "seed": 1}, shards[0].nbytes),
        ({"top_p": 0.9, "seed": 1}, shards[0].nbytes),
        ({"top_k": 50, "seed": per_row.to(torch.uint64), "slots": per_row}, rows * 50 * candidate),
        ({"top_k": 50, "top_p": 0.9, "order": "vllm", "seed": 1}, rows * 50 * candidate),
        ({"top_k": 50, "min_p": 0.1, "order": "sglang", "seed": 1}, rows * 50 * candidate),
        ({"temperature": 0, "top_p": 0.9, "order": "sglang"}, rows * candidate),
        ({"top_k": 50, "top_p": 0.9, "order": "sglang", "seed": 1}, shards[0].nbytes),
        ({"top_k": 50, "penalties": Penalties(), "seed": 1}, shards[0].nbytes),
    ]:
        assert four.sample(shards, shard_sizes=sizes, **options).bytes_sent == 16 * math.ceil(payload / 16)


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("width", [1, 30])
def test_leading_dimensions_and_strides(two, device, leading, width):
    """The shards are strided in every dimension, and require grad."""
    logits = randn(2 * width, *reversed(leading), 2, device=device)[..., 0].permute(*range(len(leading), -1, -1))
    shards = [shard.requires_grad_() for shard in logits.split_with_sizes([width] * 2, -1)]
    flat_seeds = torch.arange(math.prod(leading), device=device)
    for options in EXCHANGES:
        for seed in (4, flat_seeds):
            call = two.sample(shards, shard_sizes=(width, width), seed=seed, **options)
            assert not call.result[1].requires_grad
            assert_as_unsharded(call.result, logits, seed=seed, **options)


def test_no_rows_need_no_collective(two, device):
    for call in two.each(observed, [torch.empty(3, 0, 8, device=device)] * 2, shard_sizes=[8, 8], top_k=2):
        assert ([part.shape for part in call.result], call.collectives) == ([(3, 0), (3, 0)], 0)


def into_frames(shard, shape, **options):
    frames = [framed(*shape, dtype=dtype, device=shard.device) for dtype in (torch.int64, torch.float32)]
    out, results = zip(*frames, strict=True)
    call = observed(shard, out=out, **options)
    assert all(returned is passed for returned, passed in zip(call.result, out, strict=True))
    return call._replace(result=[result().view(shard.shape[:-1]) for result in results])


@pytest.mark.parametrize("shape", [(2, 3), (6,)], ids=str)
def test_out_is_written_and_nothing_around_it(two, device, shape):
    logits = randn(2, 3, 50, device=device)
    for options in EXCHANGES:
        call = two.sample(split(logits, [20, 30]), into_frames, shape=shape, shard_sizes=[20, 30], seed=2, **options)
        assert_as_unsharded(call.result, logits, seed=2, **options)


def into_int32_alone(shard, **options):
    tokens, result = framed(len(shard), dtype=torch.int32, device=shard.device)
    call = observed(shard, out=(tokens, None), **options)
    assert call.result[0] is tokens
    assert call.result[1] is None
    return call._replace(result=[result()])


@pytest.mark.parametrize("has_slots", [False, True])
def test_out_may_have_int32_tokens_and_no_logprobs(two, device, has_slots):
    logits = randn(6, 50, device=device)
    common = {"seed": 2, "slots": torch.arange(-1, 5, device=device) if has_slots else None}
    for options in EXCHANGES:
        call = two.sample(split(logits, [20, 30]), into_int32_alone, shard_sizes=[20, 30], **common, **options)
        assert call.result[0].tolist() == aiter_lite.sample(logits, **common, **options)[0].tolist()


def in_pairs(shard, **options):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    own, other = pairs[dist.get_rank() % 2], pairs[1 - dist.get_rank() % 2]
    torch.manual_seed(dist.get_rank())
    return observed(shard, group=own, **options), observed(shard, group=other, **options)


def test_groups_sample_on_their_own_and_refuse_outsiders(four):
    batches = randn(2, 20, 50)
    (a, b), (c, d) = (split(logits, [20, 30]) for logits in batches)
    for rank, (call, outside) in enumerate(four.each(in_pairs, [a, c, b, d], shard_sizes=[20, 30], top_k=9)):
        assert_as_unsharded(call.result, batches[rank % 2], top_k=9, generator=torch.Generator().manual_seed(rank % 2))
        assert (call.collectives, outside.collectives) == (1, 0)
        assert str(outside.error) == "group must include this rank, got one that does not"


TOKENS, LOGPROBS = torch.full((3,), 77), torch.full((3,), 77.0)
BAD_ARGUMENTS = [
    ({"logits": [1.0]}, TypeError, "logits must be a torch.Tensor, got list"),
    ({"logits": torch.zeros(3, 8).double()}, TypeError, "logits must have dtype"),
    ({"logits": torch.zeros(())}, ValueError, "logits must have at least one dimension"),
    ({"logits": torch.zeros(3, 7)}, ValueError, "a column for each of this rank's 8 tokens, got [3, 7]"),
    ({"logits": torch.zeros(3, 8, device="meta")}, ValueError, "logits must be on the CPU or a GPU, got meta"),
    ({"group": "tp"}, TypeError, "group must be a torch.distributed.ProcessGroup, got str"),
    ({"shard_sizes": torch.tensor([8, 8])}, TypeError, "shard_sizes must be a list or tuple of integers, got Tensor"),
    ({"shard_sizes": [8]}, ValueError, "a size for each of the group's 2 ranks, got 1"),
    ({"shard_sizes": [8, -1]}, ValueError, "each of shard_sizes must be from 0"),
    ({"shard_sizes": [8, 8.0]}, TypeError, "each of shard_sizes must be an integer, got float"),
    ({"shard_sizes": [0, 0]}, ValueError, "the sum of shard_sizes must be from 1 to 16777216, got 0"),
    ({"shard_sizes": [8, 2**24]}, ValueError, "the sum of shard_sizes must be from 1 to 16777216"),
    ({"vocab_size": 17}, ValueError, "vocab_size must be from 1 to 16 (the sum of shard_sizes), got 17"),
    ({"vocab_size": 0}, ValueError, "vocab_size must be from 1"),
    ({"max_top_k": 0}, ValueError, "max_top_k must be from 1"),
    ({"max_top_k": torch.tensor(4)}, TypeError, "max_top_k must be an integer, got Tensor"),
    ({"max_top_k": 4, "top_k": 5}, ValueError, "top_k must be from 1 to 4 (max_top_k), got 5"),
    ({"max_top_k": 4, "top_k": 0}, ValueError, "top_k must be from 1 to 4 (max_top_k), got 0"),
    ({"temperature": -1.0}, ValueError, "temperature must be at least 0"),
    ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
    ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
    ({"min_p": NAN}, ValueError, "min_p must be finite"),
    ({"seed": 2**64}, ValueError, "seed must be from"),
    ({"offset": -1}, ValueError, "offset must be from 0"),
    ({"generator": 1}, TypeError, "generator must be a torch.Generator"),
    ({"raw_logprobs": "yes"}, TypeError, "raw_logprobs must be True or False"),
    ({"top_k": torch.ones(3)}, TypeError, "top_k must have dtype torch.int32 or torch.int64, got torch.float32"),
    ({"top_p": torch.ones(3).int()}, TypeError, "top_p must have dtype"),
    ({"seed": torch.arange(4)}, ValueError, "seed must have shape [3], a value for each row of logits [3, 8], got [4]"),
    ({"min_p": torch.ones(3, device="meta")}, ValueError, "min_p must be on the device of logits, cpu, got meta"),
    ({"out": TOKENS}, TypeError, "out must be a (tokens, logprobs) pair"),
    ({"out": (None, LOGPROBS)}, TypeError, "out[0] must be a torch.Tensor"),
    ({"out": (LOGPROBS, TOKENS)}, TypeError, "out[0] must have dtype torch.int32 or torch.int64"),
    ({"out": (TOKENS, LOGPROBS[:2])}, ValueError, "out[1] must have shape [3]"),
    ({"out": (TOKENS[:1].expand(3), LOGPROBS)}, ValueError, "out[0] must have elements that do not overlap"),
    ({"out": (TOKENS, LOGPROBS), "seed": TOKENS}, ValueError, "out[0] must have memory of its own, got that of seed"),
    ({"order": "hf"}, ValueError, "order must be 'transformers', 'vllm' or 'sglang', got 'hf'"),
    ({"slots": torch.zeros(3)}, TypeError, "slots must have dtype torch.int32 or torch.int64"),
    ({"slots": TOKENS, "top_k": TOKENS[:2], "seed": TOKENS}, ValueError, "[2], a value for each slot of top_k [2]"),
    ({"bitmask": torch.zeros(2, 1).int()}, ValueError, "bitmask must have shape [3, 1], a row for each row of logits"),
    ({"bitmask_rows": TOKENS}, ValueError, "bitmask must be given with bitmask_rows"),
    ({"logit_bias": LogitBias(TOKENS, LOGPROBS)}, ValueError, "logit_bias.token_ids must have two dimensions"),
    ({"penalties": Penalties(torch.zeros(3, 8).int())}, ValueError, "penalties.counts must have shape [3, 16]"),
    ({"penalties": Penalties(repetition=0.0)}, ValueError, "penalties.repetition must be above 0"),
    ({"out": (TOKENS, LOGPROBS), "penalties": Penalties(rows=TOKENS)}, ValueError, "got that of penalties.rows"),
]


def refused(changes):
    out = TOKENS.clone(), LOGPROBS.clone()
    options = {"logits": torch.zeros(3, 8), "shard_sizes": [8, 8], "top_k": 2, "out": out} | changes
    call = observed(options.pop("logits"), **options)
    assert_identical(out, (TOKENS, LOGPROBS))
    return call


@pytest.mark.parametrize(("changes", "exception", "message"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
def test_a_bad_argument_raises_on_every_rank_before_any_collective(two, changes, exception, message):
    for call in two.each(refused, [changes] * 2):
        assert (type(call.error), call.collectives) == (exception, 0)
        assert message in str(call.error)


def test_a_group_is_needed():
    with refuses(ValueError, "group must be given, or torch.distributed.init_process_group called first"):
        aiter_lite.distributed.sample(torch.zeros(8), shard_sizes=[8])
