"""What the console says of a hang."""

from pathlib import Path

from stepmeter.records.hang import Hang
from stepmeter.store.hangs import report_path
from stepmeter.text import duration, printable


def hang_message(hang: Hang, run_dir: Path, rank: int, exit_status: int) -> str:
    then = (
        f"Exiting with status {exit_status}."
        if hang.action == "exit"
        else 'The run is left as it is; Watchdog(action="exit") would end it for a restart.'
    )
    return printable(
        f"no progress for {duration(hang.seconds)} at step {hang.step} ({hang.part}): {hang.text}. "
        f"The stacks are in {report_path(run_dir, rank)}. {then}"
    )
