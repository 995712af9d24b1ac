"""The disk cache: a folder for each module, named by a hash of all that went into it."""

import contextlib
import hashlib
import json
import logging
import platform
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import filelock

from aiter_lite import settings
from aiter_lite.errors import BuildError
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.spec import Spec

FORMAT = 1
_log = logging.getLogger("aiter_lite")


def load(spec: Spec) -> Callable[..., None]:
    """The module's entry point. Builds the module first if the cache lacks it."""
    import tvm_ffi  # late, since importing it starts the CUDA driver, which a forked child then cannot use

    library = build(spec)
    try:
        run = tvm_ffi.load_module(library)["run"]
    except RuntimeError as error:
        raise BuildError(f"Cannot load {library}. AITER_LITE_CACHE must allow running code. {error}") from error
    return BACKENDS[spec.target.backend].bind(run)


def build(spec: Spec, cache: Path | None = None) -> Path:
    """The path of the module's shared object, whole and checked. Needs no GPU."""
    backend = BACKENDS[spec.target.backend]
    sources = {name: spec.render(template) for name, template in backend.sources.items()}
    recipe = [FORMAT, sources, backend.flags(spec.target.arch), spec.target, platform.machine(), platform.libc_ver()[0]]
    key = _sha256(json.dumps(recipe).encode())[:20]
    cache = cache or settings.cache_folder()
    library = cache / f"{spec.module}-{spec.label}-{spec.target.arch}-{key}" / f"{spec.module}.so"
    if _is_whole(library):
        return library
    try:
        (cache / "locks").mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            # The lock only saves work, so a file system may refuse it. The rename in _publish makes a race safe.
            with contextlib.suppress(OSError, NotImplementedError):
                held.enter_context(filelock.FileLock(cache / "locks" / key))
            if not _is_whole(library):
                _compile(spec, sources, library)
    except OSError as error:
        raise BuildError(
            f"Cannot write {spec.module} to the cache ({error}). Set AITER_LITE_CACHE to a writable folder with space."
        ) from error
    return library


def _compile(spec: Spec, sources: dict[str, str], library: Path) -> None:
    started = time.perf_counter()
    private = library.parent.with_name(f".{library.parent.name}.{uuid.uuid4().hex}")
    private.mkdir()  # not mkdtemp, whose mode would shut out the cache's other users
    try:
        for name, text in sources.items():
            (private / name).write_text(text, encoding="utf-8")
        compilers = BACKENDS[spec.target.backend].compile(spec.target.arch, private / library.name)
        checksum = _sha256((private / library.name).read_bytes())
        manifest = {"format": FORMAT, "compilers": compilers, "sha256": checksum}
        (private / "manifest.json").write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        _publish(private, library)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    _log.info("built %s in %.2f s", library, time.perf_counter() - started)


def _publish(private: Path, library: Path) -> None:
    entry = library.parent
    if entry.exists() and not _is_whole(library):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        private.rename(entry)
    except OSError:
        if not _is_whole(library):  # else a process that the lock did not stop got there first
            raise


def _is_whole(library: Path) -> bool:
    try:
        manifest = json.loads(library.with_name("manifest.json").read_bytes())
        return bool(manifest["sha256"] == _sha256(library.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
