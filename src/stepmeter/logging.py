"""Rank-aware logging: every line names its rank, and debug lines come from chosen ranks only."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stepmeter.checks import is_count

__all__ = ["RankLogger", "enable_logging", "get_logger"]

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
}
# Without a carriage return, which would flush it ahead of the line that follows.
_ERASE_TERMINAL_LINE = "\x1b[2K\x1b[G"


@dataclass
class _Settings:
    """What `enable_logging` chose for this process."""

    level: int = logging.NOTSET
    debug_ranks: frozenset[int] | None = frozenset({0})
    parent_rank: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling in a spawned worker sets its logging up as the parent's is right now."""
        return _inherit_settings, (self.level, self.debug_ranks, current_rank())


_settings = _Settings()
_loggers: set[logging.Logger] = set()


class RankLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger that prints DEBUG lines only on the ranks given to `enable_logging`.

    Get one from `get_logger`. It has all the methods of `logging.LoggerAdapter`.

    Example:
        ```python
        log = sm.get_logger("train")
        log.debug("shown on any rank while DEBUG is on", enabled=True)
        ```
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataset that holds a logger takes it to spawned workers, where it must be known."""
        return get_logger, (self.logger.name,)

    def debug(  # type: ignore[override]
        self,
        msg: object,
        *args: object,
        enabled: bool | Callable[[], bool] | None = None,
        **kwargs: Any,
    ) -> None:
        """Log a DEBUG line.

        Args:
            msg: The message, as for `logging.Logger.debug`.
            args: The values for the message's `%` placeholders.
            enabled: Whether this rank prints the line, whatever ranks were chosen. If it is a
                function, it is called only when DEBUG is on.
            kwargs: Passed on to `logging`, such as `exc_info=True`.
        """
        if self.logger.isEnabledFor(logging.DEBUG):
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            self.log(logging.DEBUG, msg, *args, enabled=enabled, **kwargs)

    def log(  # type: ignore[override]
        self,
        level: int,
        msg: object,
        *args: object,
        enabled: bool | Callable[[], bool] | None = None,
        **kwargs: Any,
    ) -> None:
        if not self.logger.isEnabledFor(level):
            return
        if enabled is None:
            ranks = _settings.debug_ranks
            enabled = level > logging.DEBUG or ranks is None or current_rank() in ranks
        if not (enabled() if callable(enabled) else enabled):
            return
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        # With no handler at all, `logging` prints warnings straight to stderr.
        with nullcontext() if self.logger.hasHandlers() else _progress_bars_cleared():
            self.logger.log(level, msg, *args, **kwargs)


def get_logger(name: str) -> RankLogger:
    """Return a logger like `logging.getLogger(name)`, whose DEBUG lines come from chosen ranks.

    Args:
        name: The logger's name, usually `__name__`. The root logger is refused.

    Example:
        ```python
        log = sm.get_logger("train")
        log.info("loaded %d samples", 1000)
        ```
    """
    if not isinstance(name, str) or name in ("", logging.root.name):
        raise ValueError(
            f"name must name a logger other than the root, got {name!r}. Use get_logger(__name__)."
        )
    logger = logging.getLogger(name)
    if logger not in _loggers:
        _loggers.add(logger)
        if _settings.level:
            _attach(logger)
    return RankLogger(logger)


def enable_logging(level: str, ranks: Iterable[int] | None = (0,)) -> None:
    """Print the lines of every `get_logger` logger to stderr, each with its rank.

    A later call replaces the settings, and worker processes started afterwards inherit them.

    Args:
        level: The lowest level to print: `"debug"`, `"info"` or `"warn"`.
        ranks: The ranks whose DEBUG lines are printed, or `None` for all. Higher levels are printed
            on every rank.

    Example:
        ```python
        def main():
            sm.enable_logging("debug", ranks=(0, 1))
            sm.get_logger(__name__).debug("printed on ranks 0 and 1")
        ```
    """
    if not isinstance(level, str) or level.lower() not in _LEVELS:
        raise ValueError(f"level must be 'debug', 'info' or 'warn', got {level!r}.")
    _configure(_LEVELS[level.lower()], None if ranks is None else _checked_ranks(ranks))


def _checked_ranks(ranks: object) -> frozenset[int]:
    values = list(ranks) if isinstance(ranks, Iterable) and not isinstance(ranks, bytes) else []
    if not values or not all(is_count(rank, least=0) for rank in values):
        raise ValueError(
            f"ranks must be some non-negative integers, such as (0, 1), or None for all ranks; "
            f"got {ranks!r}."
        )
    return frozenset(map(int, values))


def _configure(level: int, debug_ranks: frozenset[int] | None) -> None:
    import multiprocessing

    _settings.level, _settings.debug_ranks = level, debug_ranks
    for logger in tuple(_loggers):
        _attach(logger)
    # `_config` is pickled for each child as it starts. An environment variable could not carry
    # the rank, which is often not known yet, and which a spawned worker cannot find by itself.
    vars(multiprocessing.current_process())["_config"][__name__] = _settings


def _inherit_settings(
    level: int, debug_ranks: frozenset[int] | None, parent_rank: int
) -> _Settings:
    _settings.parent_rank = parent_rank
    _configure(level, debug_ranks)
    return _settings


def _attach(logger: logging.Logger) -> None:
    logger.setLevel(_settings.level)
    logger.addHandler(_handler)
    # An ancestor's handler would print each line a second time.
    logger.propagate = False


def current_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    # The name is missing while torch is being imported.
    if distributed and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank())
    launcher_rank = os.environ.get("RANK", "")
    return int(launcher_rank) if launcher_rank.isdecimal() else _settings.parent_rank


@contextmanager
def _progress_bars_cleared() -> Iterator[None]:
    data = sys.modules.get("torch.utils.data")
    if current_rank() != 0 or (data and getattr(data, "get_worker_info", bool)()):
        # The bar belongs to another process, which will draw it again. A forked worker's copy of
        # it is stale, and its lock would hang the parent if the worker were killed holding it.
        if sys.stderr.isatty():
            sys.stderr.write(_ERASE_TERMINAL_LINE)
        yield
    else:
        from tqdm import tqdm

        with tqdm.external_write_mode(sys.stderr):
            yield


class _StderrHandler(logging.Handler):
    """Writes each record with its rank, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = (
                f"{datetime.fromtimestamp(record.created):%Y-%m-%d %H:%M:%S.%f} "
                f"{record.levelname} {record.filename}:{record.lineno} "
                f"[rank:{current_rank()}] {self.format(record)}\n"
            )
            with _progress_bars_cleared():
                sys.stderr.write(line)
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


_handler = _StderrHandler()
