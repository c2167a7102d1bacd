"""One line of text for each kind of event that `watch` and the report show."""

from collections import defaultdict

from stepmeter.store.events import Event
from stepmeter.text import number

NOTABLE = {
    "resume": "resumed",
    "resume_check": "{text}",
    "phase": "phase {name}",
    "checkpoint": "saved",
    "spike": "{name} spiked to {value}",
    "non_finite": "the loss is {loss}",
    "skip": "skipped an update: {cause}",
    "stop": "stopped: {reason}",
    "control": "{command}: {text}",
    "message": "{text}",
    "warning": "warning: {text}",
}


def note(event: Event) -> str:
    fields = {name: number(v) if isinstance(v, float) else v for name, v in event.items()}
    return NOTABLE[event["kind"]].format_map(defaultdict(str, fields))
