"""Downloads from the Hugging Face Hub: tried again when it falters, and reported in a form that suits the log.

The Hub's client tries again by itself only while it fetches a file's metadata or body. It gives up at the first failure
to resolve a revision, and at the first 5xx for a file, so the whole download is repeated here.
"""

import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from octavo_runtime import loading
from octavo_runtime.errors import StartupError, first_line

log = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 2, 4, 8, 15)
_REPORT_SECONDS = 15
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Xet's client, which fetches the weights, tells what happened only in an error's text.
_XET_ERROR = re.compile(r"CAS (Client|service) error|File reconstruction error", re.IGNORECASE)
_XET_STATUS = re.compile(r"HTTP status (?:server|client) error \((\d{3})")


class IncompleteCacheError(StartupError):
    """The Hub cannot be asked, and the cache holds only some of the files."""

    def __init__(self, name: str, folder: Path, missing: list[str], cause: str) -> None:
        super().__init__(f"cannot load model {name!r}: the cache lacks {', '.join(missing)}, and {cause}")
        self.folder = folder
        self.missing = missing
        self.cause = cause


@dataclass(frozen=True)
class Hub:
    cache: str | None = None
    token: str | None = field(default=None, repr=False)

    @loading.interlude("downloading")
    def download(self, name: str, revision: str | None, patterns: Sequence[str], progress: bool = False) -> Path:
        """The folder that holds those of the model's files that match."""
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                return self._download_once(name, revision, patterns, progress)
            except Exception as error:  # the HTTP client's own errors come through
                trouble = _passing_trouble(error)
                pause = next(pauses, None)
                if trouble is None or pause is None:
                    raise self._explained(error, name, revision, patterns) from None
            log.warning("fetching %s from the Hub failed (%s); trying again in %g s", name, trouble, pause)
            time.sleep(pause)

    def _download_once(self, name: str, revision: str | None, patterns: Sequence[str], progress: bool) -> Path:
        from huggingface_hub import snapshot_download

        report = _Report(name, is_wanted=progress)
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=self.cache,
            token=self.token,
            allow_patterns=list(patterns),
            tqdm_class=None if progress and sys.stderr.isatty() else report.bar_class(),
        )
        report.write()
        return Path(folder)

    def _explained(self, error: Exception, name: str, revision: str | None, patterns: Sequence[str]) -> StartupError:
        from huggingface_hub import errors

        if snapshot := getattr(error, "snapshot_path", None):
            folder = Path(snapshot)
            cause = f"the Hub did not supply the rest: {first_line(error.__cause__ or error)}"
            return IncompleteCacheError(name, folder, self._missing(name, folder, patterns), cause)
        if isinstance(error, errors.GatedRepoError):
            reason = "it is gated; accept its terms on the Hub and set HF_TOKEN or --hf-token"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = f"it has no revision {revision!r}"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            reason = "it is neither a folder nor a model on the Hub (a private one needs HF_TOKEN)"
        else:
            reason = f"it is not a folder, and fetching it from the Hub failed: {first_line(error)}"
        if self.token:  # an HTTP client quotes a header that it cannot send
            reason = reason.replace(repr(self.token)[1:-1], "(the token)")
        return StartupError(f"cannot load model {name!r}: {reason}")

    def _missing(self, name: str, folder: Path, patterns: Sequence[str]) -> list[str]:
        """By the listing that the cache kept of this commit."""
        from huggingface_hub import get_cached_repo_tree

        listed = (file.path for file in get_cached_repo_tree(name, revision=folder.name, cache_dir=self.cache))
        wanted = (path for path in listed if any(fnmatchcase(path, pattern) for pattern in patterns))
        return sorted(path for path in wanted if not (folder / path).exists())


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _passing_trouble(error: Exception) -> str | None:
    """What went wrong, if a later try may well succeed."""
    # Whichever HTTP library this release of the client uses.
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if named := _XET_STATUS.search(str(cause)):
            status = int(named[1])
        if status in _PASSING_STATUSES:
            return f"status {status}"
        # A host that cannot be reached at all is not tried again.
        if isinstance(cause, httpx.ReadError | httpx.ReadTimeout | httpx.RemoteProtocolError):
            return type(cause).__name__
        if status is None and _XET_ERROR.search(str(cause)):
            return "a broken transfer from Xet"
    return None


class _Report:
    """A log line now and then, in place of bars that would redraw into a file."""

    def __init__(self, name: str, is_wanted: bool) -> None:
        self._name = name
        self._is_wanted = is_wanted
        self._bytes: Any = None  # the client's bar that counts what has been written
        self._last_line = time.monotonic()

    def bar_class(self) -> Any:
        from tqdm import tqdm

        report = self

        class Unseen(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs["disable"] = True
                super().__init__(*args, **kwargs)
                if kwargs.get("unit") == "B":  # the last of these; an earlier one counts the network's bytes
                    report._bytes = self

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self is report._bytes and self.total:
                    loading.begin(f"downloading, {100 * self.n // self.total:.0f}%")
                if time.monotonic() - report._last_line >= _REPORT_SECONDS:
                    report.write()

        return Unseen

    def write(self) -> None:
        self._last_line = time.monotonic()
        bar = self._bytes
        if self._is_wanted and bar is not None and bar.total:
            percent = 100 * bar.n // bar.total
            log.info("downloading %s: %.1f of %.1f MiB (%d%%)", self._name, bar.n / 2**20, bar.total / 2**20, percent)
