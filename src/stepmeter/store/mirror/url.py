"""A mirror's URL, and the credentials that it may hold."""

import re
from urllib.parse import unquote

from stepmeter.store.secrets import HIDDEN, declare_secret, hide_secrets

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
# A secret key may hold a slash, so the login ends at the last `@`.
_LOGIN = re.compile(r"(?<=://)[^/:@]*:(.*)@")


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_SCHEME.match(text))


def check_url(url: object) -> str:
    """From now on, its credentials are hidden wherever they turn up."""
    if not (isinstance(url, str) and is_url(url) and url.partition("://")[2].strip("/ ")):
        # What was given may be nothing but a credential, so it is not quoted.
        raise ValueError(
            'mirror must be a URL with a scheme and a path, such as "s3://bucket/runs/gpt" or '
            '"file:///mnt/backup/gpt"'
        )
    for secret in _secrets_in(url):
        declare_secret(secret)
    return url


def shown(url: str) -> str:
    """For messages and files."""
    return _LOGIN.sub("", url).partition("?")[0].rstrip("/")


def check_path(path: str, url: str) -> None:
    """`path` is what the driver has made of `url`. It would name files with what it left in."""
    login, query = _LOGIN.search(url), _query_of(url)
    is_left_in = (login and f":{login[1]}@" in path) or (query and f"?{query}" in path)
    if is_left_in and not is_url(path):
        raise ValueError(
            "its driver takes no password or query in the URL. Give it the credentials in its "
            "environment variables or in fsspec's configuration"
        )


def without_credentials(text: str, url: str) -> str:
    """A driver's error may quote any piece of the URL."""
    pieces = (piece for secret in _secrets_in(url) for piece in (secret, *secret.split("/")))
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", HIDDEN, text)
    return hide_secrets(text)


def _query_of(url: str) -> str:
    return _LOGIN.sub("", url).partition("?")[2].rstrip("/")


def _secrets_in(url: str) -> set[str]:
    found = {login[1]} if (login := _LOGIN.search(url)) else set()
    found.update(pair.partition("=")[2] or pair for pair in _query_of(url).split("&"))
    return {form for secret in found if secret for form in (secret, unquote(secret))}
