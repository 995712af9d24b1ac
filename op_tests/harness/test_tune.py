"""`aiter-lite tune`: the whole command in the emulator, and its choices, both with made-up times."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cache_support import command
from hypothesis import given, settings
from hypothesis import strategies as st
from platforms import emulated
from support import needs_gpu

from aiter_lite import BuildError, jit
from aiter_lite.cli import tune
from aiter_lite.core import choices, tuned, tuned_query
from aiter_lite.core.choices import Choice
from aiter_lite.core.target import Target, target_named
from aiter_lite.harness import timing
from aiter_lite.harness.tuning import modules
from aiter_lite.harness.tuning.checker import Checker
from aiter_lite.harness.tuning.crossover import Crossover
from aiter_lite.harness.tuning.search import Search
from aiter_lite.jit import ffi, parallel
from aiter_lite.ops.experts import declaration as experts
from aiter_lite.ops.fused.cases import GateCase
from aiter_lite.ops.fused.declaration import GateKey
from aiter_lite.ops.fused.steps import TABLE_WEIGHTS
from aiter_lite.ops.routing import declaration as routing
from aiter_lite.ops.routing.declaration import ROUTE, RouteKey

HOPPER = Target("cuda", "sm_90")
QWEN = "--op topk_softmax --dtype bf16 --num-experts 128 --topk 8 --renormalize"
ROUTER = RouteKey(torch.bfloat16, 128, 8, "softmax", True)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_LITE_TUNING", str(tmp_path / "config" / "tuned.json"))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped.json")
    return tmp_path / "config" / "tuned.json"


def choice_at(steps, size):
    return next(choice for most, choice in steps if size <= (most or size))


def steps_of(rows, target=HOPPER):
    return [(row.most_rows, row.choice(target)) for row in rows]


def running(spec, forced, size):
    steps = steps_of([row for row in spec.constants["variants"] if not row.strided], spec.target)
    return steps[-forced][1] if forced else choice_at(steps, size)


@pytest.fixture
def emulate(monkeypatch):
    """Builds for the emulator. `cost(choice, size)` is the timer, and `edit` may plant a bug."""
    if missing := emulated.missing():
        pytest.skip(f"needs {missing}")

    def emulate(target, cost, edit=str):
        specs, now, serving = {}, [], modules.Module.serving

        def build_all(wanted, folder, jobs):
            outcomes = []
            for spec in wanted.values():
                shape = SimpleNamespace(spec=lambda target, spec=spec: spec)
                (library,) = emulated.load(shape, target, False, edit).args
                specs[str(library)] = spec
                # As CUDA's, whose modules are given no stream.
                outcomes.append(
                    SimpleNamespace(spec=replace(spec, target=HOPPER), entry=SimpleNamespace(library=library))
                )
            return outcomes

        def device_us(call, inputs):
            if not now[-1].forced:
                call(inputs[0])
            return cost(running(specs[now[-1].library._name], now[-1].forced, len(inputs[0])), len(inputs[0]))

        monkeypatch.setattr(emulated, "ffi", SimpleNamespace(**vars(ffi) | {"entry_point": lambda path: path}))
        monkeypatch.setattr(parallel, "build_all", build_all)
        monkeypatch.setattr(modules.Module, "serving", lambda self, where: now.append(self) or serving(self, where))
        monkeypatch.setattr(timing, "device_us", device_us)
        monkeypatch.setattr(tune, "target_of", lambda *_: target)

    return emulate


def test_the_fastest_right_candidate_wins_and_calls_then_get_it(emulate, table, monkeypatch):
    def plant(source):
        return source.replace("queue.pop_if(queue", "queue.pop_if(LANES != 4 && queue")

    monkeypatch.setattr(routing, "THREADS", (128,))  # for fewer builds
    monkeypatch.setattr(routing, "MIN_LANES", {"teams": 4, "sieve": 64})
    emulate(HOPPER, lambda choice, size: (choice.lanes or 99) + (choice.pdl == "late"), plant)
    shape = "--op topk_sigmoid --dtype fp16 --num-experts 24 --topk 3"
    done = command(f"tune {shape} --num-tokens 5 --device cpu --json")
    monkeypatch.setattr(routing, "THREADS", (128, 256))
    (result,) = done.json["shapes"]
    assert done.code == 1
    wrong = [f"teams lanes=4 threads=128 pdl={pdl}" for pdl in ("late", "early")]
    assert [failure["candidate"] for failure in result["errors"]] == wrong
    assert f"{wrong[0]}: the values of output 0 differ" in done.err
    assert [(size["num_tokens"], size["before_us"], size["after_us"]) for size in result["sizes"]] == [
        (1, 33, 8),
        (5, 33, 8),
    ]
    first, second, *_ = command(f"explain {shape} --arch sm_90 --json").json["modules"][0]["kernels"]
    assert (first["most_rows"], first["symbol"], first["tuned"]["file"]) == (5, "topk_teams_of_8", str(table))
    assert (second["most_rows"], second["symbol"]) == (512, "topk_teams_of_32")


@pytest.mark.parametrize(
    ("shape", "best"),
    [
        ("--op moe_sum --dtype bf16 --hidden-size 64", Choice("sum", None, 64, 1, "late")),
        pytest.param("--op moe_align --num-experts 300", Choice("align", None, 512, 2, "late"), marks=pytest.mark.slow),
    ],
)
def test_other_operators(emulate, table, monkeypatch, shape, best):
    monkeypatch.setattr(experts, "THREADS", (64,))
    emulate(HOPPER, lambda choice, size: 1.0 if choice == best else 1.25)
    done = command(f"tune {shape} --num-tokens 3 --device cpu")
    assert done.code == 0, done.err
    assert "3     1.25       1.00      1.25x" in done.out
    assert tuned.read(table)[0]["rows"][0] == {"most_rows": 3} | best.fields()


@pytest.mark.slow
def test_a_thread_for_each_expert_can_win(emulate, monkeypatch, table):
    monkeypatch.setattr(routing, "THREADS", ())  # for fewer builds
    emulate(HOPPER, lambda choice, size: 1.0 if choice == choices.Choice("spread", None, 128, 1, "early") else 2.0)
    done = command("tune --op topk_sigmoid --dtype fp16 --num-experts 24 --topk 3 --num-tokens 5 --device cpu")
    assert done.code == 0, done.err
    assert tuned.read(table)[0]["rows"][0] == {"most_rows": 5, "kernel": "spread", "threads": 128, "pdl": "early"}


@pytest.mark.parametrize(
    ("op", "arch"),
    [
        ("route_and_align", "gfx1100"),
        pytest.param("gate --hidden-size 64", "sm_90", marks=pytest.mark.slow),
        pytest.param("gate_and_align --hidden-size 64", "gfx1100", marks=pytest.mark.slow),
    ],
)
def test_a_crossover_moves_down_and_back_up(emulate, monkeypatch, table, op, arch):
    emulate(target_named(arch), None)
    timed, plan, most_rows = Crossover._timed, Crossover._plan, {}
    shape = "--dtype bf16 --num-experts 16 --topk 2 --renormalize"

    def noted(self, module, most):
        planned = plan(self, module, most)
        most_rows[planned] = most
        return planned

    monkeypatch.setattr(Crossover, "_plan", noted)
    monkeypatch.setattr(Crossover, "_timed", lambda self, size: (timed(self, size), size))
    for best in (2, 0, 4):

        def time(self, module, timed, best=best):
            (call, inputs), size = timed
            with module.serving(self.key.operator):
                call(inputs[0])
            return size if size <= most_rows[module] else best + 0.5

        monkeypatch.setattr(Crossover, "_time", time)
        done = command(f"tune --op {op} {shape} --device cpu")
        assert done.code == 0, done.err
        (entry,) = tuned.read(table)
        assert entry["rows"] == [{"most_rows": best, "kernel": "fused"}] * bool(best) + [{"kernel": "apart"}]
        explained = command(f"explain --op {op.split()[0]} {shape} --arch {arch} --json").json["modules"]
        fused = [each["kernels"][-1]["most_rows"] for each in explained if each["options"]["op"] == op.split()[0]]
        assert fused == [best] * bool(best)


def test_a_large_gate_is_timed_where_it_is_still_one_launch():
    key = GateKey.around(ROUTER.replace(num_experts=256), torch.bfloat16, torch.bfloat16)
    search = Crossover(GateCase("gate", key, hidden_size=7168), HOPPER, torch.device("cpu"), None)
    rows_per_token, limit = 256 * 7168 / TABLE_WEIGHTS, key.max_rows(HOPPER)
    assert (search.spans[-1].most, search.steps()[0][0]) == (limit // rows_per_token, limit)
    for span in search.spans:
        span.chosen = choices.FUSED if span.most <= 2 else choices.APART
    assert search.steps()[0][0] // rows_per_token == 2


class Pretended:
    """A module that runs nothing."""

    now = None

    def __init__(self, spec, forced=0):
        self.spec, self.forced = spec, forced

    def _replace(self, forced):
        return Pretended(self.spec, forced)

    def serving(self, operator):
        Pretended.now = self
        return contextlib.nullcontext()


@pytest.fixture
def pretend(monkeypatch):
    """Builds and runs nothing. `cost(choice, size, spec)` is the timer."""

    def pretend(cost, build=Pretended, failure=lambda spec: None):
        def device_us(call, size):
            return cost(running(Pretended.now.spec, Pretended.now.forced, size), size, Pretended.now.spec)

        monkeypatch.setattr(modules, "load_all", lambda specs, *_: list(map(build, specs)))
        monkeypatch.setattr(timing, "device_us", device_us)
        monkeypatch.setattr(Search, "_timed", lambda self, size: (None, size))
        monkeypatch.setattr(Checker, "__init__", lambda *_, **__: None)
        monkeypatch.setattr(Checker, "failure", lambda *_: failure(Pretended.now.spec))
        monkeypatch.setattr(tune, "target_of", lambda *_: HOPPER)

    return pretend


def changed_sizes(words=QWEN, code=0):
    done = command(f"tune {words} --device cpu --json")
    assert done.code == code, done.err
    return [size["num_tokens"] for size in done.json["shapes"][0]["sizes"] if size["before"] != size["after"]]


@pytest.mark.parametrize(
    ("lanes", "share", "wins"), [(32, 0.99, False), (32, 0.97, True), (16, 0.97, False), (16, 0.94, True)]
)
def test_a_gain_must_be_more_than_noise_and_more_still_for_a_new_kernel(pretend, lanes, share, wins):
    pretend(lambda choice, *_: share if choice == Choice("teams", lanes, 64, 1, "late") else 1.0)
    assert changed_sizes(f"{QWEN} --num-tokens 64") == [1, 64] * wins


def test_a_lucky_timing_does_not_win(pretend):
    seen = set()
    pretend(lambda choice, size, spec: 1.0 if choice.threads != 64 or choice in seen else seen.add(choice) or 0.5)
    assert not changed_sizes(f"{QWEN} --num-tokens 64")


def test_a_choice_must_not_lose_at_the_other_end_of_its_span(pretend):
    pretend(lambda choice, size, spec: 1.0 if choice.threads != 64 else 0.5 if size > 50 else 1.1)
    assert changed_sizes(f"{QWEN} --num-tokens 64,100") == [65, 100]


def test_a_choice_that_slows_the_real_module_is_given_up(pretend):
    def cost(choice, size, spec):
        crowded = type(spec) is jit.Spec and any(row.threads == 64 for row in spec.constants["variants"])
        return 0.5 if choice == Choice("teams", 32, 64, 1, "late") and size <= 16 else 1.0 + 0.1 * crowded

    pretend(cost)
    assert changed_sizes(f"{QWEN} --num-tokens 16,128") == []
    assert changed_sizes(f"{QWEN} --num-tokens 16") == [1, 16]


def test_tuned_rows_are_never_slower_and_larger_sizes_keep_theirs(pretend, table):
    current = steps_of(ROUTER.variants(HOPPER))

    @settings(max_examples=12)
    @given(st.integers(0, 999), st.sets(st.integers(1, 5000), min_size=1, max_size=5))
    def holds(seed, sizes):
        def cost(choice, size, spec=None):
            return 1 + hash((seed, choice.lanes, choice.threads, len(choice.pdl), size.bit_length())) % 100 / 200

        pretend(cost)
        table.unlink(missing_ok=True)
        tuned.write(table, [])
        changed_sizes(f"{QWEN} --num-tokens {','.join(map(str, sizes))}")
        new = steps_of(ROUTER.variants(HOPPER))
        assert all(cost(choice_at(new, size), size) <= cost(choice_at(current, size), size) for size in sizes)
        assert all(choice_at(new, size) == choice_at(current, size) for size in (max(sizes) + 1, 5001, 10**6))

    holds()


def is_new(spec):
    return type(spec) is jit.Spec and spec.constants["variants"][0].threads == 64


def test_a_real_module_that_is_wrong_or_does_not_build_is_not_written(pretend):
    def cost(choice, *_):
        return choice.threads

    pretend(cost, failure=lambda spec: "ids differ" if is_new(spec) else None)
    assert not changed_sizes(code=1)
    pretend(cost, build=lambda spec: BuildError("no") if is_new(spec) else Pretended(spec))
    assert not changed_sizes(code=1)


def test_a_shape_whose_current_rows_are_wrong_is_left_and_the_others_are_tuned(pretend, table):
    pretend(lambda *_: 1.0, failure=lambda spec: "sums differ" if "float16" in spec.label.split("-") else None)
    done = command("tune --op moe_sum --dtype fp16,fp32 --device cpu")
    assert (done.code, "the current rows: sums differ" in done.err, "FAILED" in done.out) == (1, True, True)
    assert [entry["query"]["dtype"] for entry in tuned.read(table)] == ["float32"]


def test_a_model_is_its_own_shapes_each_once(pretend, tmp_path, table):
    pretend(lambda *_: 1.0)
    done = command("tune --model deepseek-v4-flash,qwen3 --num-tokens 4 --device cpu --output", tmp_path / "other")
    assert "once AITER_LITE_TUNING names it" in done.out
    assert sorted(entry["measured"].split()[1] for entry in tuned.read(tmp_path / "other")) == [
        *("moe_align", "moe_sum", "ragged_topk", "ragged_topk", "route", "route", "route", "sample", "sample")
    ]
    assert not table.exists()


def test_the_samplers_share_an_entry_that_plain_sample_measures(pretend, table):
    pretend(lambda *_: 1.0)
    assert command("tune --op verify,token_logprobs --edits --dtype bf16 --num-tokens 4 --device cpu").code == 0
    (entry,) = tuned.read(table)
    assert entry["query"] == {"module": "module_sample", "dtype": "bfloat16"}
    assert entry["measured"] == "--op sample --dtype bf16 --vocab 151936"


def test_another_table_is_tuned_from_its_own_rows_and_not_from_the_users(pretend, tmp_path, table):
    other, query = tmp_path / "other", tuned_query.of_key(ROUTER)
    for file, lanes in ((other, 8), (table, 16)):
        rows = [{"kernel": "teams", "lanes": lanes, "threads": 64}]
        tuned.write(file, [{"arch": "sm_90", "query": query, "rows": rows}])
    before = tuned.read(other)[0]["rows"]
    pretend(lambda *_: 1.0)
    assert not changed_sizes(f"{QWEN} --num-tokens 4 --output {other}")
    assert tuned.read(other)[0]["rows"] == before


@pytest.mark.parametrize(
    ("error", "jobs", "code", "kept"),
    [(torch.OutOfMemoryError, 3, 1, ["bfloat16", "float32"]), (KeyboardInterrupt, 1, 130, ["float32"])],
)
def test_a_shape_that_stops_the_run_does_not_cost_the_others(pretend, table, error, jobs, code, kept):
    def cost(choice, size, spec):
        if spec.options["dtype"] == "fp16":
            raise error
        return 1.0

    pretend(cost)
    assert command(f"tune --op moe_sum --dtype fp32,fp16,bf16 --device cpu -j {jobs}").code == code
    assert [entry["query"]["dtype"] for entry in tuned.read(table)] == kept


def test_a_shape_with_one_kernel_has_nothing_to_tune(pretend, table):
    pretend(None)
    done = command("tune --op topk_sigmoid --dtype fp32 --num-experts 2000 --topk 2 --device cpu")
    assert (done.code, "nothing to tune" in done.out, table.exists()) == (0, True, False)


def test_a_cpu_has_nothing_to_tune(table):
    done = command("tune --model qwen3 --device cpu")
    assert (done.code, "nothing to tune on a CPU" in done.err, table.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "pass --model"),
        (f"{QWEN} --num-tokens 999999999", "--num-tokens must be"),
        (f"{QWEN} --num-tokens {','.join(map(str, range(1, 99)))}", "the number of sizes"),
        ("--model qwen3 --vocab 99999999", "--vocab must be"),
        ("--model qwen3 --hidden-size 9999999999", "--hidden-size must be"),
        (f"{QWEN} --output /", "not a file"),
        (f"{QWEN} --output {__file__}", "not valid JSON"),
        (f"{QWEN} --output {__file__}/tuned.json", "tuned.json cannot be written"),
        (f"{QWEN} --arch sm_80", "unrecognized"),
    ],
)
def test_bad_arguments_are_refused_before_any_build(pretend, table, words, cause):
    pretend(None, build=None)
    done = command(f"tune --device cpu {words}")
    assert (done.code, cause in done.err, table.exists()) == (2, True, False)


def test_every_router_of_a_sweep_can_be_called():
    flags = {"bias": torch.float32, "hashed": True, "capped": True, "counted": True, "num_shared": 1}
    key = ROUTE.tunables.representative([RouteKey(torch.float32, 8, 2, "softmax", dialect="sglang", **flags)])
    search = Search(ROUTE.case("route", key), HOPPER, torch.device("cpu"), None)
    call, inputs = search._timed(3)
    assert call(inputs[0])[1].shape == (3, 2)
    assert Checker(search._hard_cases()[0]).failure(torch.device("cpu")) is None


@needs_gpu
def test_on_a_gpu(cache, table):
    done = command(f"tune {QWEN} --num-tokens 64")
    assert done.code == 0, done.err
    assert command(f"explain {QWEN} --json").json["modules"][0]["kernels"][0]["tuned"]["file"] == str(table)
    assert not cache.exists()


@needs_gpu
def test_in_engine_on_a_gpu(cache, table):
    done = command("tune --op moe_sum --dtype bf16 --num-tokens 4 --in-engine")
    assert done.code == 0, done.err
    assert tuned.read(table)[0]["measured"].endswith(" --in-engine")


def test_in_engine_every_choice_is_timed_that_way_and_may_go_without_overlap(pretend, table, monkeypatch):
    pretend(lambda choice, *_: 1 + (choice.pdl != "off"))
    in_loop = timing.device_us
    monkeypatch.setattr(timing, "engine_us", lambda *timed, are_weights: in_loop(*timed))
    monkeypatch.delattr(timing, "device_us")
    assert command(f"tune {QWEN} --num-tokens 1 --in-engine").code == 0
    assert tuned.read(table)[0]["rows"][0].get("pdl", "off") == "off"
