import re

import pytest
from support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/routing.md", "docs/engines.md", "docs/align.md", "docs/sampling.md"]
)
def test_the_examples_run_and_print_what_they_say(page, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    exec(code, {})
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
