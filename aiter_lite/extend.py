"""What another package needs to add an operator. docs/adding-an-operator.md is a tour."""

from aiter_lite.backends.portable import in_range, write
from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.args import Args, Contiguous, Counters, Out
from aiter_lite.core.choices import Choice, Tunables
from aiter_lite.core.fields import Dtype, Names, Option
from aiter_lite.core.key import Key
from aiter_lite.core.models import Model
from aiter_lite.core.operator import Alias, Operator
from aiter_lite.core.target import Target
from aiter_lite.harness.case import Case, Grid, Tensors
from aiter_lite.harness.compare import require, require_equal
from aiter_lite.harness.inputs import CPU, hard_logits, laid_out, poisoned, randint, randn
from aiter_lite.harness.timing import Call

__all__ = [
    "CPU",
    "Alias",
    "Args",
    "Call",
    "Case",
    "Choice",
    "Contiguous",
    "Counters",
    "Dtype",
    "Grid",
    "Key",
    "Model",
    "Names",
    "Operator",
    "Option",
    "Out",
    "Target",
    "Tensors",
    "Tunables",
    "arguments",
    "cupy_arrays",
    "hard_logits",
    "in_range",
    "laid_out",
    "poisoned",
    "randint",
    "randn",
    "require",
    "require_equal",
    "write",
]
