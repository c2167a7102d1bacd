"""Carries out what `stepmeter control` asks for."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from stepmeter.callbacks.watchdog.diagnosis import diagnose
from stepmeter.control.commands import COMMANDS
from stepmeter.control.listener import POLL_SECONDS, Listener, open_folder
from stepmeter.control.lr_scale import LaterScales
from stepmeter.engine.callback import Callback
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.run import Run
from stepmeter.store.control_files import MOST_ANSWER_BYTES, Answer, Request
from stepmeter.store.secrets import hide_secrets

_COLLECTIVES_SECONDS = 2.0
# JSON spells a character in up to six bytes.
_MOST_STACKS_CHARACTERS = MOST_ANSWER_BYTES // 7


class _Delivery(NamedTuple):
    key: str
    request: Request


class Control(Callback):
    """Let `stepmeter control` save, pause or stop the run, and let other commands see it is alive.

    It is a default callback, so you pass it only with `defaults=False`.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.RunLog(), sm.CsvLogger(), sm.Control(), defaults=False)
        ```
    """

    keeps_stop = True
    run_attributes = ("_listener", "_later_scales", "_saved")

    _listener: Listener | None = None
    _saved: Mapping[str, Any] | None = None
    _lr_scale = 1.0

    def on_train_begin(self, run: Run) -> None:
        self._saved, self._training_thread = None, threading.get_ident()
        launch, self._later_scales = run.ranks.on_first(
            lambda: (open_folder(run), LaterScales.find(run))
        )
        if launch is not None:
            self._listener = Listener(run, launch, self._deliver)
        if self._lr_scale != 1.0:
            run.request_lr_scale(self._lr_scale)
        if self._later_scales:
            run.add_callback(self._later_scales)

    def on_request(self, request: object) -> None:
        run, listener = self.run, self._listener
        if not isinstance(request, _Delivery) or listener is None:
            return
        # Take the request only now, since the command may withdraw it at any time until then.
        with run.exclude_time("control"):
            if not run.ranks.on_first(partial(listener.take, request.key)):
                return
        reply = partial(listener.answer, request.key)
        command = COMMANDS[request.request.command](run, request.request, reply, self._saved)
        if (refusal := command.refusal()) is not None:
            command.finish("refused", refusal)
            return
        if request.request.command == "scale-lr":
            run.remove_callback(self._later_scales)
        if not run.rank:
            run.add_callback(command)
        command.start()

    def on_event(self, event: Mapping[str, Any]) -> None:
        kind, listener = event["kind"], self._listener
        if kind == "control":
            self._lr_scale = event.get("lr_scale", self._lr_scale)
        if listener is None:
            return
        if kind == "checkpoint" and "path" in event:
            self._saved = event
        elif kind in ("hang", "hang_recovered"):
            listener.note_hang(hide_secrets(str(event.get("text"))) if kind == "hang" else None)
        elif kind == "end" and self.run.has_ended:
            self._listener = None
            if self.run.directory is not None:
                # A run that has neither a heartbeat nor an `end` event on disk would look dead.
                self.run.directory.flush()
            listener.close()

    def state_dict(self) -> dict[str, Any]:
        return {"lr_scale": self._lr_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lr_scale = state["lr_scale"]

    def _deliver(self, key: str, request: Request) -> None:
        if request.command == "stacks":
            self._answer_with_stacks(key)
        else:
            self.run.poll(partial(self._request_once_training, _Delivery(key, request)))

    def _request_once_training(self, delivery: _Delivery) -> float | None:
        """Pass the request to the engine once the first step has begun.

        Until then, a resume has not restored the data order and the RNG state.
        """
        run = self.run
        if not run.step_open and run.step == run.first_step:
            return POLL_SECONDS / 10
        run.request(delivery)
        return None

    def _answer_with_stacks(self, key: str) -> None:
        run, listener = self.run, self._listener
        if listener is None:
            return
        # NCCL asks CUDA about its collectives, and a stuck GPU may never answer.
        describe = partial(diagnose, run, self._training_thread)
        text = call_within(_COLLECTIVES_SECONDS, describe) or describe(collectives=False)
        listener.answer(key, Answer("done", hide_secrets(text)[:_MOST_STACKS_CHARACTERS]))
        run.poll(self._record_stacks)

    def _record_stacks(self) -> None:
        run = self.run
        run.event("control", command="stacks", outcome="done", text="showed the stacks")
        if run.directory is not None:
            run.directory.flush(wait=False)
