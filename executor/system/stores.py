"""Opens paths and URLs, the latter through fsspec, so that nothing stale is read and no bucket is made."""

import base64
import errno
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from slotgraph.executor.system.credentials import redacted, with_credentials
from slotgraph.graph.errors import StorageError

_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::.*://)")
_WEB_LOGIN = re.compile(r"(https?://)([^/?]*)@(.*)")


def _check_no_credentials(url: str, path: str) -> None:
    """Refuses a URL whose driver left its credentials in the path, where they could be sent or printed."""
    if redacted(path) != path:
        raise StorageError(
            f"cannot open {redacted(url)}: its driver takes no credentials in a URL; "
            "give them in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def file_system(url: str) -> tuple[Any, str]:
    """Returns a URL's file system and its path there. Listings are not cached, as others write there too."""
    import fsspec

    system, path = fsspec.core.url_to_fs(url := with_credentials(url))
    if "://" not in path:  # only on the web is the path a whole URL
        _check_no_credentials(url, f"any://{path}")
    if system.async_impl:  # the cloud stores. Some other drivers would hand this option on to their clients
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    system.invalidate_cache()
    return system, path


def as_path(location: Any) -> Path:
    """Turns a URL into a UPath, which has a Path's methods but which only fsspec can open."""
    if is_remote(location):
        if location.protocol in ("", "file", "local"):
            return Path(location.path)
        if location.storage_options.get("use_listings_cache") is False:
            return location
    elif not (isinstance(location, str) and _URL.match(location)):
        return Path(location)
    try:
        from upath import UPath

        # Another process may be writing there, so listings must be fresh.
        options: dict[str, Any] = {"use_listings_cache": False}
        whole = with_credentials(location) if isinstance(location, str) else location
        if login := _WEB_LOGIN.fullmatch(str(whole)):  # a UPath would print it
            secret = unquote(login[2] if ":" in login[2] else f"{login[2]}:").encode()
            options["headers"] = {"Authorization": f"Basic {base64.b64encode(secret).decode()}"}
            whole = login[1] + login[3]
        path = UPath(whole, **options)
        _check_no_credentials(str(whole), str(path))
        path.fs  # noqa: B018 (this imports the driver)
        return Path(path.path) if path.protocol in ("", "file", "local") else path
    except (ImportError, ValueError) as error:
        raise StorageError(
            f"cannot open {redacted(str(location))}, which needs pip install 'slotgraph[remote]' "
            f"and fsspec's driver for that scheme: {redacted(str(error))}"
        ) from None


def is_remote(path: Path) -> bool:
    return hasattr(path, "fs")


def _check_top_exists(path: Any) -> None:
    top = re.match("/*[^/]*", path.path)[0]  # type: ignore[index]
    if not path.fs.exists(top):
        raise FileNotFoundError(f"the bucket {top!r} does not exist") from None


def check_bucket(path: Any) -> None:
    """Refuses a path in a bucket that does not exist, before the work whose result is to go there."""
    try:
        path.fs.find(path.path)
    except FileNotFoundError:
        _check_top_exists(path)
    except PermissionError:
        pass  # a user may be allowed to write, though not to list


def write_making_folders(file: Any, write: Callable[[], object]) -> None:
    """Writes a remote file.

    It creates missing parent folders if the store has folders, but never a bucket.
    """
    try:
        write()
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) or error.errno == errno.ENOENT):
            raise
        _check_top_exists(file)
        file.fs.makedirs(file.parent.path, exist_ok=True)
        write()


def private_temporary_folder() -> Path:
    """Returns a local folder that all of this user's processes share, and that nobody else can read."""
    folder = Path(tempfile.gettempdir(), f"slotgraph-{os.getuid()}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"the temporary folder {folder} is another user's; set TMPDIR")
    return folder
