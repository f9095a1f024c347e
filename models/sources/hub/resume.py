"""Downloads a large file so that a later run can go on with it. The Hub client would start it over."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # its __all__ is built at run time
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from huggingface_hub.utils.tqdm import tqdm


def fetch_resumably(url: str, token: str | None, scratch: Path, place: Callable[[str], Path]) -> None:
    """Puts the file at `place(its SHA-256)`, where the client then finds it.

    Only bytes that have that digest get there. Any other case is left to the client's own download.
    """
    if constants.HF_XET_HIGH_PERFORMANCE:  # the user asked for the client's parallel transfer
        return
    remote = get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    digest, size = remote.etag or "", remote.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    scratch.mkdir(parents=True, exist_ok=True)
    partial = scratch / f"{digest}.torchchat.incomplete"
    with WeakFileLock(partial.with_suffix(".lock")):
        if place(digest).exists():
            return
        partial.touch()
        while (held := partial.stat().st_size) < size:
            try:
                _append(url, token, partial, held, size)
            except Exception:  # The HTTP library, and so its errors, change with the client's version.
                if partial.stat().st_size <= held:
                    raise
            if partial.stat().st_size <= held:
                break
        with partial.open("rb") as file:
            sound = hashlib.file_digest(file, "sha256").hexdigest() == digest
        if sound:
            partial.replace(place(digest))
        else:
            partial.unlink()


def _append(url: str, token: str | None, partial: Path, held: int, size: int) -> None:
    # The HTTP library drops the token when the Hub redirects to its storage.
    headers = build_hf_headers(token=token) | {"Range": f"bytes={held}-", "Accept-Encoding": "identity"}
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        start = held if response.status_code == 206 else 0  # a mirror may ignore the range
        name = url.rpartition("/")[2]
        look = {"desc": name, "unit": "B", "unit_scale": True, "disable": None}  # None: only on a terminal
        bar = tqdm(total=size, initial=start, **look)  # type: ignore[no-untyped-call]
        with bar, partial.open("ab" if start else "wb") as file:
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))
