"""What an entry of a tuned table is for: its arch and its query, in one spelling however they were typed."""

from typing import TYPE_CHECKING, Any

from aiter_lite.core import names, registry
from aiter_lite.core.fields import Record
from aiter_lite.core.target import target_named

if TYPE_CHECKING:
    from aiter_lite.core.key import Key

Subject = tuple[str, dict[str, Any]]

_NEUTRAL = {"num_experts": 1, "k": 1, "groups": 1, "hashed": False}  # format 1 allows these in any query


def of_key(key: "Key") -> dict[str, Any]:
    return _stored(key.operator.table, key.query().checked({}))


def subject(arch: str, query: dict[str, Any]) -> Subject:
    """Raises ValueError, with the field to blame, where no call could ask for it."""
    target, table = target_named(arch), names.word(query.get("module"))
    if target.backend == "cpu":
        raise ValueError(f"only GPUs are tuned, and {arch!r} is a CPU")
    # A first call comes by, which should import other packages only if it must.
    is_known = any(each.table == table for each in registry.operators(installed=False))
    kinds = {each.table: each.query or each.key for each in registry.operators(installed=not is_known)}
    if table not in kinds:
        raise ValueError(f'"module" must be one of {", ".join(kinds)}, got {query.get("module")!r}')
    fields = kinds[table].option_fields()
    if unknown := [
        n for n, value in query.items() if n not in ("module", *fields) and (n, value) not in _NEUTRAL.items()
    ]:
        raise ValueError(f'a query of {table} has no "{unknown[0]}", only {", ".join(["module", *fields])}')
    values = {n: fields[n].parse(f'"{n}"', _whole(value)) for n, value in query.items() if n in fields}
    try:
        return target.arch, _stored(table, kinds[table].of(values).checked(kinds[table].spelt('"{}"'.format)))
    except TypeError as error:
        raise ValueError(str(error)) from error


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stored(table: str, query: Record) -> dict[str, Any]:
    """Unlike a manifest, it has torch's names for dtypes."""
    options = Record.options(query).items()
    return {"module": table} | {n: names.dtype_name(names.DTYPES[v]) if v in names.DTYPES else v for n, v in options}
