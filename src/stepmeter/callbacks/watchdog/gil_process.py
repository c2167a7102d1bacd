"""The process that `gil.py` starts. Until a beat is late it imports nearly nothing."""

import os
import select
import sys
import time

_TICK_SECONDS = 0.5
# A busy machine can keep a thread waiting without anything being wrong.
_SPARE_SECONDS = 1.0


def main(pid: int, options: str, search_path: str) -> None:
    beat, silent_seconds, silence = "", 0.0, None
    # Forked loader workers keep the pipe open after the rank has gone.
    while os.getppid() == pid:
        began = time.monotonic()
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (beats := os.read(0, 1 << 16)):
                return
            beat, silent_seconds, silence = beats.decode().splitlines()[-1], 0.0, None
        elif beat and not _is_stopped(pid):
            silent_seconds += min(time.monotonic() - began, 2 * _TICK_SECONDS)
            limit, thread, step, part = beat.split(maxsplit=3)
            if silent_seconds >= float(limit) + _SPARE_SECONDS:
                if silence is None:
                    from ast import literal_eval

                    sys.path += [each for each in literal_eval(search_path) if each not in sys.path]
                    from stepmeter.callbacks.watchdog.gil_report import Rank, Silence

                    rank = Rank(pid, **literal_eval(options))
                    silence = Silence(rank, int(thread), int(step), part)
                    # The rank may have come back during the imports.
                    continue
                silence.lasts(silent_seconds)


def _is_stopped(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b") ")[2][:1] in (b"T", b"t")


if __name__ == "__main__":
    try:  # noqa: SIM105
        main(int(sys.argv[1]), *sys.argv[2:])
    except (ProcessLookupError, FileNotFoundError):
        # The rank has gone since the last look.
        pass
