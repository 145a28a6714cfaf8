"""Keeps the passwords and tokens in URLs out of what is stored and printed.

A URL's secrets are replaced by placeholders as it comes in, and are put back only to open it. They stay in
this process's memory.
"""

import re
import threading
from collections.abc import Callable

from slotgraph.graph.errors import StorageError

_PLACEHOLDER = "REDACTED"
# A password may hold a slash, as AWS's secret keys do, so only its digits tell a port from it.
_PASSWORD = r"(?P<user>[^\s/:@?]*:)(?!\d*/)(?P<password>(?:(?!://)[^\s@])*(?:@[^\s/@?]*)*)"
_URL = re.compile(
    rf"(?P<scheme>[a-z][a-z0-9+.-]{{0,30}}://)(?:{_PASSWORD}@|(?P<name>[^\s/:@?]+)@)?"
    r"(?P<host>[^\s/?'\"]*)(?P<rest>(?:[^\s'\"]|[ '](?=[^:\n]{0,200}\?))*)"
)
_CHAIN = re.compile(r"(::(?=[a-z][a-z0-9+.-]*://))")  # between the links of zip://a.csv::https://host/a.zip
_SECRET_PARAMETER = re.compile(
    r"([?&][\w.-]*(?:sig|token|key|secret|pass|pwd|auth|credential|session|jwt|code)[\w.-]*=)([^&#]*[^&#:,])",
    re.IGNORECASE,
)

_secrets: dict[str, list[str]] = {}  # by scheme and host, so that none is ever sent to another host
_adding = threading.Lock()


def _with_secrets_replaced(text: str, replace: Callable[[str, str], str]) -> str:
    def replace_in(url: re.Match[str]) -> str:
        scheme, name, host, rest = url.group("scheme", "name", "host", "rest")
        origin, is_web = scheme + host, scheme in ("http://", "https://")
        login = ""
        if url["user"]:
            login = f"{url['user']}{replace(origin, url['password'])}@"
        elif name:  # on the web a name alone is a token; elsewhere it is a user or a container
            login = f"{replace(origin, name) if is_web else name}@"
        if is_web:
            rest = _SECRET_PARAMETER.sub(lambda pair: pair[1] + replace(origin, pair[2]), rest)
        return scheme + login + host + rest

    return "".join(_URL.sub(replace_in, link) for link in _CHAIN.split(text))


def redacted(text: str) -> str:
    """Replaces the secrets of every URL in the text. URLs that differ in a secret still differ afterwards."""

    def hide(origin: str, secret: str) -> str:
        if not secret or secret.startswith(_PLACEHOLDER):
            return secret
        with _adding:
            known = _secrets.setdefault(origin, [])
            if secret not in known:
                known.append(secret)
            return f"{_PLACEHOLDER}{known.index(secret) or ''}"

    return _with_secrets_replaced(text, hide)


def with_credentials(url: str) -> str:
    """Puts back the secrets that `redacted` took out."""

    def reveal(origin: str, placeholder: str) -> str:
        if not (match := re.fullmatch(rf"{_PLACEHOLDER}(\d*)", placeholder)):
            return placeholder
        if (number := int(match[1] or 0)) >= len(_secrets.get(origin, ())):
            raise StorageError(f"{url} was stored without its credentials; give the whole URL again")
        return _secrets[origin][number]

    return _with_secrets_replaced(url, reveal)
