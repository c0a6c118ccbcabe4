"""Data sets on the Hugging Face Hub: pinned to a commit, then streamed."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from forklab.data.rows import Row
from forklab.errors import InputError, NodeError

TIMEOUT_SECONDS = 5.0
# The Hub counts requests in windows of 5 minutes. These waits add up to more than two windows.
_ATTEMPTS, _FIRST_WAIT, _LONGEST_WAIT = 12, 2.0, 120.0

T = TypeVar("T")


class _RateLimited(NodeError):
    pass


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and bool(re.fullmatch("[0-9a-f]{40}", revision))


def resolve_dataset(dataset: str, revision: str | None) -> str | None:
    """The commit that the revision names now, or None if the Hub cannot be asked."""
    if is_offline():
        return None
    from huggingface_hub import HfApi, errors

    api, name = HfApi(endpoint=os.environ.get("HF_ENDPOINT")), f"The Hub data set '{dataset}'"
    try:
        info = _patiently(
            name, partial(api.dataset_info, dataset, revision=revision, timeout=TIMEOUT_SECONDS)
        )
        if info.gated:  # Anyone may see that it exists; reading it is another matter.
            _patiently(name, partial(api.auth_check, dataset, repo_type="dataset"))
    except _RateLimited as error:
        raise InputError(str(error)) from None
    except errors.HFValidationError:
        raise InputError(f"{name} is not named like owner/name. For local files, use `path`.") from None
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision '{revision}'.") from None
    except (errors.RepositoryNotFoundError, errors.DisabledRepoError):
        raise InputError(f"{name} does not exist, or is private and needs `hf auth login`.") from None
    except Exception:  # Releases of huggingface_hub raise the errors of different HTTP libraries.
        return None
    return info.sha


def stream_hub(dataset: str, subset: str | None, split: str, revision: str | None) -> Iterator[Row]:
    """The split's rows in their stored order. Only as much is downloaded as is read."""
    import datasets

    name = "/".join(filter(None, [dataset, subset, split]))
    load = partial(datasets.load_dataset, dataset, subset, split=split, revision=revision, streaming=True)
    yield from hub_rows(open_hub(name, load), name)


def open_hub(name: str, request: Callable[[], T]) -> T:
    try:
        return _patiently(name, request)
    except _RateLimited:
        raise
    except (ValueError, KeyError, FileNotFoundError, RuntimeError) as error:
        raise InputError(f"Cannot open {name}: {error} Check `hub`, `subset` and `split`.") from None
    except Exception as error:
        raise NodeError(f"Cannot reach {name} ({type(error).__name__}). Check the network.") from error


def _patiently(name: str, request: Callable[[], T]) -> T:
    """The libraries wait out a 429 on listings and files, but not on a data set's info."""
    import stamina

    @stamina.retry(
        on=_RateLimited, attempts=_ATTEMPTS, timeout=None, wait_initial=_FIRST_WAIT, wait_max=_LONGEST_WAIT
    )
    def attempt() -> T:
        try:
            return request()
        except Exception as error:
            if not _is_rate_limit(error):
                raise
            problem = f"{name}: the Hub limits this account's requests (status 429)."
            logging.getLogger(__name__).warning("%s", problem)
            raise _RateLimited(
                f"{problem} Run again later, with fewer jobs, or after `hf auth login`."
            ) from None

    return attempt()


def _is_rate_limit(error: BaseException | None) -> bool:
    """The libraries wrap some HTTP errors in errors of their own."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 429 or _is_rate_limit(error.__cause__ or error.__context__)


@contextmanager
def reading_hub(name: str, rows_read: Callable[[], int] = lambda: 0) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Only its kind is shown, since its text may hold a signed address.
        cause = "the Hub limits this account's requests" if _is_rate_limit(error) else type(error).__name__
        raise NodeError(f"Reading {name} broke off after {rows_read()} rows ({cause}).") from error


def hub_rows(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    number = 0
    with reading_hub(name, lambda: number):
        for number, fields in enumerate(rows, 1):
            yield Row(fields, f"{name} (row {number})")
