"""Where messages and heartbeats go. A URL is a secret, so no error here quotes one."""

import logging
import os
import re
import urllib.request
from collections.abc import Callable, Iterable
from functools import partial
from urllib.parse import parse_qsl, urlencode, urlsplit

from stepmeter.callbacks.notify.outbox import Message, Send
from stepmeter.store.secrets import declare_secret

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_WEB = ("http", "https")
_TIMEOUT_SECONDS = 10.0


Ping = Callable[[], None]


def declare(urls: Iterable[str | None]) -> None:
    """Declare these URLs as secrets, to be redacted anywhere, such as in the command line."""
    for url in filter(None, urls):
        declare_secret(_expand(url))


def service(given: str) -> Send:
    """Return a function that sends to a URL. A web URL unknown to apprise is a JSON webhook."""
    url = _resolve("url", given)
    try:
        import apprise
    except ImportError:
        raise ImportError(
            "Notify needs apprise. Install it with: pip install 'stepmeter[notify]'"
        ) from None
    # In async mode apprise uses a thread pool, which delays the exit and does not survive a fork.
    services = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
    # apprise logs an error, with most of the URL, for each one that it does not know.
    log = logging.getLogger("apprise")
    log.addFilter(_drop)
    try:
        # A list, since apprise would split a string at its commas.
        is_known = services.add([url]) or (_is_web(url) and services.add([_as_json_webhook(url)]))
    finally:
        log.removeFilter(_drop)
    if not is_known:
        raise ValueError(
            "url is not a URL that apprise supports (it is not shown, since it is a secret). "
            "Write it like https://hooks.slack.com/services/..., ntfy://topic or "
            "mailto://user:password@host"
        )

    def send(message: Message) -> bool:
        return bool(services.notify(message.body, message.title, message.level, "text"))

    return send


def heartbeat(given: str) -> Ping:
    url = _resolve("heartbeat", given)
    if not _is_web(url) or urlsplit(url).username or not url.isascii() or len(url.split()) > 1:
        raise ValueError(
            "heartbeat must be an http:// or https:// URL without spaces or a login (it is not "
            "shown, since it is a secret)"
        )
    return partial(_get, url)


def _resolve(option: str, given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f'{option} must be a URL or "$VARIABLE"; got {type(given).__name__}')
    declare([given])
    if not (url := _expand(given)) and given.strip():
        raise ValueError(f"Notify has no {option}: set {given.strip()}, or pass the URL itself")
    return url


def _expand(url: str) -> str:
    """Expand a whole `$NAME` or `${NAME}`. A `$` inside a URL stays: it may be in a password."""
    variable = _VARIABLE.fullmatch(url.strip())
    return (os.environ.get(variable[1] or variable[2], "") if variable else url).strip()


def _drop(record: logging.LogRecord) -> bool:
    return False


def _get(url: str) -> None:
    urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS).close()


def _is_web(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in _WEB and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _as_json_webhook(url: str) -> str:
    parts = urlsplit(url)
    # apprise passes on only those parameters that start with a dash.
    query = urlencode([(f"-{name}", value) for name, value in parse_qsl(parts.query, True)])
    return parts._replace(scheme=parts.scheme.replace("http", "json"), query=query).geturl()
