"""aiter_lite.distributed.sample on 2 and 4 gloo processes, against `sample` on the whole rows."""

import math

import pytest
import torch
import torch.distributed as dist
from distributed_support import Ranks, assert_as_unsharded, observed, split
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, INF, NAN, randint, randn, refuses
from vocab_support import FILTERS, assert_follows, assert_identical, framed, hard_rows

import aiter_lite
import aiter_lite.distributed
from aiter_lite.ops.sampling.reference import Distribution

# One way through each kind of exchange.
EXCHANGES = [{"top_k": 7, "top_p": 0.9}, {"top_k": 7, "raw_logprobs": True}, {"temperature": 0}, {"top_p": 0.9}]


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
        "seed": draw(st.integers(0, 2**63 - 1)),
        "offset": draw(st.integers(0, 2**63 - 1)),
        "raw_logprobs": draw(st.booleans()),
    }
    if draw(st.booleans()):
        options["top_k"] = torch.tensor(draw(st.lists(st.integers(-1, 20), min_size=9, max_size=9)))
        options["max_top_k"] = draw(st.integers(1, 15) | st.none())
    return logits, sizes, options


def check_problem(ranks, device, problem):
    logits, sizes, options = problem
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    ranks.check(logits.to(device), sizes, **options)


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
    ({"seed": 2**63}, ValueError, "seed must be from"),
    ({"offset": -1}, ValueError, "offset must be from 0"),
    ({"generator": 1}, TypeError, "generator must be a torch.Generator"),
    ({"raw_logprobs": "yes"}, TypeError, "raw_logprobs must be True or False"),
    ({"top_k": torch.ones(3)}, TypeError, "top_k must have dtype torch.int32 or torch.int64, got torch.float32"),
    ({"top_p": torch.ones(3).int()}, TypeError, "top_p must have dtype"),
    ({"seed": torch.arange(4)}, ValueError, "seed must have shape [3], as the rows of logits, got [4]"),
    ({"min_p": torch.ones(3, device="meta")}, ValueError, "min_p must be on the device of logits, cpu, got meta"),
    ({"out": TOKENS}, TypeError, "out must be a (tokens, logprobs) pair"),
    ({"out": (TOKENS, None)}, TypeError, "out[1] must be a torch.Tensor"),
    ({"out": (LOGPROBS, TOKENS)}, TypeError, "out[0] must have dtype torch.int64"),
    ({"out": (TOKENS, LOGPROBS[:2])}, ValueError, "out[1] must have shape [3]"),
    ({"out": (TOKENS[:1].expand(3), LOGPROBS)}, ValueError, "out[0] must have elements that do not overlap"),
    ({"out": (TOKENS, LOGPROBS), "seed": TOKENS}, ValueError, "out[0] must have memory of its own, got that of seed"),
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
