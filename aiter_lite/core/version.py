"""The version of this copy of the package, which no copy with other sources shares."""

import functools
import hashlib
import importlib.metadata
import re

from aiter_lite.core import settings

UNKNOWN = "0.2.0.dev0"  # as pyproject.toml's fallback_version


@functools.cache
def version() -> str:
    # Only beside the package: another copy may be installed further along the path.
    found = importlib.metadata.distributions(name="aiter-lite", path=[str(settings.PACKAGE.parent)])
    installed = next((each.version for each in found), None) or UNKNOWN
    # A checkout changes after it is installed. A wheel names no commit if it is of a tree with edits, or without git.
    if settings.KERNELS.is_relative_to(settings.PACKAGE) and not re.search(r"\.dev0$|[.+]d\d{8}$", installed):
        return installed
    return f"{installed}{'.' if '+' in installed else '+'}src{_sources_digest()}"


def _sources_digest() -> str:
    digest = hashlib.sha256()
    for folder, suffixes in [
        (settings.PACKAGE, {".py"}),
        (settings.KERNELS, {".h"}),
        (settings.TEMPLATES, {".j2"}),
        (settings.CONFIGS, {".toml", ".json"}),
    ]:
        for path in sorted(path for path in folder.rglob("[!.]*") if path.suffix in suffixes):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]
