"""The tuned tables: their format, their precedence, and what is done with a bad one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cache_support import chosen, command
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, ROOT

from aiter_lite.core import capability, models, registry, settings, tuned, tuned_query
from aiter_lite.core.choices import Choice
from aiter_lite.core.target import Target, target_named
from aiter_lite.ops.experts.declaration import AlignKey, SumKey
from aiter_lite.ops.fused.declaration import GateAndAlignKey, GateKey, RouteAndAlignKey
from aiter_lite.ops.routing.declaration import RouteKey
from aiter_lite.ops.sampling.declaration import TopkKey
from aiter_lite.ops.sparse.declaration import RaggedKey

TABLES = list(dict.fromkeys(operator.table for operator in registry.operators()))

SAMPLE = ROOT / "op_tests/data/tuning-1.json"
HOPPER = Target("cuda", "sm_90")
ROUTER = RouteKey(torch.bfloat16, 96, 6, "softmax")
EXPLAIN = "explain --op topk_softmax --dtype bf16 --num-experts 96 --topk 6 --renormalize --arch sm_90"
GOOD = {"kernel": "teams", "lanes": 8, "threads": 128}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_LITE_TUNING", str(tmp_path / "mine" / "tuned.json"))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped.json")
    (tmp_path / "mine").mkdir()
    return tmp_path / "mine" / "tuned.json"


def entry(rows, shape=ROUTER, arch="sm_90"):
    return {"arch": arch, "query": tuned_query.of_key(shape), "rows": rows}


def in_full(key):
    """With every field that format 1 has."""
    fields = {
        name: str(value).removeprefix("torch.") if name == "dtype" else value
        for name, value in vars(key.query()).items()
    }
    return {"module": key.operator.table, "num_experts": 1, "k": 1, "groups": 1, "hashed": False} | fields


def steps(shape, target=HOPPER):
    return [(row.most_rows, row.choice(target)) for row in capability.rows(shape, target)]


def origins(shape, target=HOPPER):
    return {row.origin and row.origin.file for row in capability.rows(shape, target)}


def test_a_table_of_format_1_still_serves(table):
    shutil.copy(SAMPLE, table)
    assert steps(ROUTER) == [(64, Choice("sieve", 32, 64, 1, "late")), (None, Choice("teams", 8, 256, 1, "early"))]
    assert steps(TopkKey(torch.float16))[0] == (4, Choice("chunks", cluster=8, pdl="late"))
    assert steps(SumKey(torch.bfloat16), target_named("gfx942"))[0] == (16, Choice("sum", threads=64))
    assert [steps(AlignKey(experts))[0][0] == 4096 for experts in (1, 256, 257)] == [1, 1, 0]
    assert "{&teams_of_8, ~0u, 256, 8, 1, gpu::Pdl::early}" in ROUTER.spec(HOPPER).instantiate("launcher")


def test_an_entry_is_only_for_its_arch_and_query(table):
    shutil.copy(SAMPLE, table)
    assert origins(ROUTER.replace(score="sigmoid", counted=True)) == {table}
    others = [{"k": 5}, {"num_experts": 97}, {"dtype": torch.float16}, {"bias": torch.float32}, {"hashed": True}]
    assert [origins(ROUTER.replace(**other)) for other in others] == [{None}] * len(others)
    assert origins(ROUTER, Target("cuda", "sm_100")) == {None}


@pytest.mark.parametrize(
    ("shape", "row"),
    [(ROUTER.replace(k=1), GOOD), (AlignKey(8), {"kernel": "align", "threads": 512})],
)
def test_a_query_may_be_spelt_in_full(table, shape, row):
    tuned.write(table, [entry([row], shape) | {"query": in_full(shape)}])
    assert origins(shape) == {table}
    tuned.write(table, [entry([row], shape)])
    assert tuned.read(table) == [entry([row], shape)]


def test_only_the_samplers_entries_may_have_clusters_of_16(table):
    sampler, aligner = TopkKey(torch.float16), AlignKey(8)
    rows = {sampler: {"kernel": "chunks"}, aligner: {"kernel": "align", "threads": 512}}
    for cluster, users in [(8, {sampler, aligner}), (16, {sampler}), (32, set())]:
        tuned.write(table, [entry([row | {"cluster": cluster}], shape) for shape, row in rows.items()])
        assert {shape for shape in rows if origins(shape) == {table}} == users


def test_the_users_table_comes_before_the_shipped_one(table, monkeypatch):
    tuned.write(tuned.SHIPPED, [entry([GOOD])])
    assert origins(ROUTER) == {tuned.SHIPPED}
    tuned.write(table, [entry([GOOD])])
    assert origins(ROUTER) == {table}
    monkeypatch.setenv("AITER_LITE_TUNING", "off")
    assert origins(ROUTER) == {tuned.SHIPPED}


def test_where_the_users_table_is(monkeypatch, tmp_path):
    monkeypatch.delenv("AITER_LITE_TUNING", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert settings.tuning_file() == tmp_path / "aiter_lite/tuned.json"
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert settings.tuning_file() == tmp_path / ".config/aiter_lite/tuned.json"
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert tuned.files() == [tuned.SHIPPED]


def test_every_shipped_entry_can_be_used(monkeypatch):
    monkeypatch.setenv("AITER_LITE_TUNING", "off")
    assert json.loads(tuned.SHIPPED.read_text())["format"] == tuned.FORMAT
    for number, each in enumerate(tuned.read(tuned.SHIPPED), start=1):
        measured = each["measured"].partition(" --vocab")[0].partition(" --hidden-size")[0]
        (options,) = chosen(f"{measured} --arch {each['arch']}")
        rows = registry.parse(options).variants(target_named(each["arch"]))
        assert {row.origin for row in rows} == {(tuned.SHIPPED, number)}


def test_a_fused_operators_entry_only_cuts_the_tables_rows(table, caplog):
    shape, apart = RouteAndAlignKey.around(ROUTER), {"kernel": "apart"}
    listed = steps(shape)
    for most, expected in [(12, [*listed[:2], (12, listed[2][1]), listed[-1]]), (10**6, listed)]:
        tuned.write(table, [entry([{"most_rows": most, "kernel": "fused"}, apart], shape)])
        assert (steps(shape), origins(shape)) == (expected, {table})
    for rows in ([{"kernel": "fused"}], [apart | {"most_rows": 4}, apart]):
        tuned.write(table, [entry(rows, shape)])
        assert origins(shape) == {None}
    assert 'must be "apart"' in caplog.text


def test_a_models_prebuild_still_aligns_fewer_experts(table):
    shutil.copy(SAMPLE, table)
    for model in models.table().values():
        built = [steps(shape) for shape in registry.for_model(model) if isinstance(shape, AlignKey)]
        assert all(steps(AlignKey(model.num_experts // ranks)) in built for ranks in (1, 2, 8))


@pytest.mark.parametrize(
    "rows",
    [
        *(None, [], "teams", [3], [GOOD, GOOD], [GOOD | {"most_rows": 5}]),
        *([GOOD | {"most_rows": most}, GOOD] for most in (0, -1, 2**31, 1.0, True, "8")),
        [GOOD | {"most_rows": 9}, GOOD | {"most_rows": 9}, GOOD],
        *([GOOD | {"kernel": name}] for name in ("dropped", "hash", "general", "teams; }", ["teams"])),
        *([GOOD | {"lanes": lanes}] for lanes in (0, 2, 12, 64, 8.0, "8", None)),
        *([GOOD | other] for other in ({"threads": 1024}, {"cluster": 2}, {"cluster": True}, {"pdl": 1}, {"new": 1})),
        [{"lanes": 8, "threads": 128, "kernal": "teams"}],
    ],
    ids=json.dumps,
)
def test_an_entry_that_cannot_be_used_is_passed_over_and_kept(table, caplog, rows):
    tuned.write(tuned.SHIPPED, [entry([GOOD])])
    other = SumKey(torch.float16)
    tuned.write(table, [entry(rows)])
    tuned.write(table, [entry([{"kernel": "sum", "threads": 256}], other)])
    assert (origins(ROUTER), origins(ROUTER), origins(other)) == ({tuned.SHIPPED}, {tuned.SHIPPED}, {table})
    assert [f"entry 2 of {table}" in message for message in caplog.messages] == [True]
    assert entry(rows) in tuned.read(table)


def test_an_entry_in_other_spellings_is_used_and_replaced(table, caplog):
    query = {"module": "Route", "dtype": "BF16", "num_experts": 96.0, "k": 6, "hashed": "no"}
    tuned.write(table, [{"arch": "9.0", "query": query, "rows": [GOOD | {"kernel": "Teams "}]}])
    assert (origins(ROUTER), caplog.messages) == ({table}, [])
    tuned.write(table, [entry([GOOD])])
    assert tuned.read(table) == [entry([GOOD])]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"module": "rout"}, f'"module" must be one of {", ".join(TABLES)}, got'),
        ({"module": ["route"]}, '"module" must be one of'),
        ({"dtype": "bflaot16"}, "\"dtype\" must be fp32, fp16, bf16 or computed, got 'bflaot16'"),
        ({"dtype": "mixed"}, '"dtype" must be'),
        ({"topk": 6}, 'a query of route has no "topk"'),
        ({"module": "moe_sum"}, 'a query of moe_sum has no "num_experts"'),
        ({"module": "moe_align", "k": 1}, "\"dtype\" must be 'none'"),
        *(({"k": k}, '"k" must be ') for k in ("6", 0, 6.5, None, float("inf"))),
        ({"k": 97}, '"k" and "groups" must be at most "num_experts"'),
        ({"num_experts": 90, "groups": 3}, '"num_experts" must be 4 times the size of a group'),
        ({"hashed": True, "groups": 2}, 'a hashed router has no "groups"'),
        ({"arch": "H100"}, "arch must be a GPU's"),
        ({"arch": "x86-64"}, "only GPUs are tuned"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_entry_that_no_call_can_ask_for_is_named_and_kept(table, caplog, change, cause):
    query, other = tuned_query.of_key(ROUTER) | change, ROUTER.replace(k=2)
    bad = {"arch": query.pop("arch", "sm_90"), "query": query, "rows": [GOOD]}
    table.write_text(json.dumps({"format": 1, "entries": [bad, entry([GOOD], other)]}))
    assert (origins(other), origins(ROUTER)) == ({table}, {None})
    assert [f"entry 1 of {table}: {cause}" in message for message in caplog.messages] == [True]
    tuned.write(table, [entry([GOOD])])
    assert bad in tuned.read(table)


def test_a_second_entry_for_one_shape_is_named(table, caplog):
    table.write_text(json.dumps({"format": 1, "entries": [entry([GOOD]), entry([GOOD], arch="SM_90")]}))
    assert origins(ROUTER) == {table}
    assert f"Entry 2 of {table} is for the same shape as entry 1" in caplog.text
    assert caplog.messages[0] in command("info").out


def test_a_table_that_is_named_and_missing_is_told(table, caplog):
    assert origins(ROUTER) == {None}
    assert caplog.messages == [f"AITER_LITE_TUNING names {table}, which does not exist. Going on without it."]


def test_an_empty_file_is_told_and_can_be_filled(table, caplog):
    table.touch()
    assert origins(ROUTER) == {None}
    tuned.write(table, [entry([GOOD])])
    assert (origins(ROUTER), caplog.messages) == ({table}, [f"{table} is an empty file. Going on without it."])


@given(st.integers(1, 40), st.integers(1, 1600), st.integers(0, 2), st.booleans(), st.sampled_from([None, *DTYPES]))
def test_every_query_of_a_call_is_taken_as_it_is(groups, size, shared, hashed, dtype):
    router = RouteKey(torch.float16, groups * size, size, "softmax", False, dtype, shared, groups, hashed=hashed)
    router = router.without_idle_groups()
    shapes = [router, RouteAndAlignKey.around(router), GateKey.around(router, torch.float16, dtype or torch.float16)]
    shapes += [GateAndAlignKey(**vars(shapes[-1])), AlignKey(size), SumKey(router.dtype), TopkKey(router.dtype)]
    shapes += [RaggedKey(router.dtype)]
    assert {shape.operator.table for shape in shapes} == set(TABLES)
    for shape in shapes:
        assert tuned_query.subject("sm_90", in_full(shape)) == ("sm_90", tuned_query.of_key(shape))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2, "tables": {}}', "it has format 2, and this release reads 1. Upgrade"),
        ('{"format": 1, "entries": [\n{', "not valid JSON"),
        ('{"format": 1, "arch": "sm_90", "op": "topk"}', 'a list of "entries"'),
        ('{"format": 1, "entries": [], "notes": "mine"}', "and nothing else"),
        ('{"format": 1, "entries": [{"arch": "sm_90"}]}', "entry 1 must be"),
        ("[]", "not a JSON object"),
    ],
)
def test_a_file_that_is_no_table_is_neither_used_nor_overwritten(table, caplog, text, cause):
    table.write_text(text)
    assert origins(ROUTER) == {None}
    assert cause in caplog.text
    assert cause in command("info").out
    with pytest.raises(ValueError, match=cause):
        tuned.write(table, [entry([GOOD])])
    assert [path.read_text() for path in table.parent.iterdir()] == [text]


def test_writing_keeps_other_entries_the_mode_and_a_link(table, tmp_path):
    real = shutil.copy(SAMPLE, tmp_path / "real.json")
    real.chmod(0o640)
    table.symlink_to(real)
    tuned.write(table, [])
    assert json.loads(real.read_text()) == json.loads(SAMPLE.read_text())
    tuned.write(table, [entry([GOOD])])
    assert tuned.read(real) == [*tuned.read(SAMPLE)[:-1], entry([GOOD])]
    assert (table.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


def test_a_write_that_fails_leaves_the_table(table, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    shutil.copy(SAMPLE, table)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        tuned.write(table, [entry([GOOD])])
    assert [path.read_text() for path in table.parent.iterdir()] == [SAMPLE.read_text()]


def test_a_lock_that_another_host_holds_is_named(table, monkeypatch):
    shutil.copy(SAMPLE, table)
    table.with_name(".tuned.json.lock").write_text("1\nanother-host\n")
    monkeypatch.setattr(tuned, "LOCK_SECONDS", 0)
    with pytest.raises(ValueError, match=r"is locked.*remove .*\.tuned\.json\.lock"):
        tuned.write(table, [entry([GOOD])])
    assert table.read_text() == SAMPLE.read_text()


def test_writers_at_once_lose_nothing_even_without_flock(table, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda k: tuned.write(table, [entry([GOOD], ROUTER.replace(k=k))]), range(2, 34)))
    assert sorted(each["query"]["k"] for each in tuned.read(table)) == list(range(2, 34))


def test_any_legal_rows_come_back_as_written(table):
    @given(st.data(), st.sampled_from(["sm_90", "sm_75", "gfx942"]), st.integers(1, 1024), st.integers(1, 64))
    def holds(data, arch, experts, k):
        shape, target = ROUTER.replace(num_experts=experts, k=min(k, experts)), target_named(arch)
        limits = [*sorted(data.draw(st.sets(st.integers(1, 2**31 - 1), max_size=4))), None]
        written = [
            (most, data.draw(st.sampled_from(shape.operator.tunables.choices(shape.query(), target))))
            for most in limits
        ]
        tuned.write(table, [entry(tuned.as_rows(written), shape, arch)])
        assert steps(shape, target) == written

    holds()


def test_explain_and_info_say_where_rows_come_from(table):
    assert f"{table} (does not exist)" in command("info").out
    before = command(f"{EXPLAIN} --json").json["modules"][0]
    tuned.write(table, tuned.read(SAMPLE))
    after = command(f"{EXPLAIN} --json").json["modules"][0]
    assert (before["kernels"][0]["tuned"], after["kernels"][0]["tuned"]) == (None, {"file": str(table), "entry": 4})
    assert before["name"] != after["name"]
    assert f"{table}, entry 4  sieve" in command(EXPLAIN).out
    assert f"{table} (1 shape for gfx942, 3 shapes for sm_90)" in command("info").out
