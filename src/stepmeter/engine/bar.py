"""The tqdm class behind all of stepmeter's progress bars."""

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    """It starts no monitor thread, which would outlive the bar."""

    monitor_interval = 0
