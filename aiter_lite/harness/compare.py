"""How a reference reports a mismatch."""

from torch import Tensor


def require(holds: Tensor, problem: str, got: Tensor, expected: Tensor) -> None:
    if holds.all():
        return
    bad_rows = (~holds).any(-1).reshape(-1).nonzero().flatten()
    row = int(bad_rows[0])
    got_row, expected_row = (values.reshape(-1, values.shape[-1])[row, :64].tolist() for values in (got, expected))
    raise AssertionError(f"{problem} in {len(bad_rows)} rows. Row {row}: got {got_row}, expected {expected_row}")


def require_equal(name: str, got: Tensor, expected: Tensor) -> None:
    """Exactly, but any NaN equals another."""
    require((got == expected) | (got.isnan() & expected.isnan()), f"{name} differ", got, expected)
