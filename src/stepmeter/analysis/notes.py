"""One line of text for each kind of event that `watch` and the report show."""

from collections import defaultdict

from stepmeter.store.events import Event
from stepmeter.text import duration, number

NOTABLE = {
    "resume": "resumed",
    "resume_check": "{text}",
    "phase": "phase {name}",
    "checkpoint": "saved",
    "spike": "{name} spiked to {value}",
    "non_finite": "the loss is {loss}",
    "skip": "skipped an update: {cause}",
    "new_level": "accepted the level as normal, after {spikes} spikes in a row",
    "rollback": "rolled back to step {to_step}",
    "no_rollback": "did not roll back: {reason}",
    "stop": "stopped: {reason}",
    "control": "control: {text}",
    "profile": "{text}",
    "hang": "hang: {text}",
    "hang_recovered": "recovered from the hang after {seconds}",
    "message": "{text}",
    "warning": "warning: {text}",
}


def is_notable(event: Event) -> bool:
    return (event["kind"] in NOTABLE and not event.get("repeat")) or is_pause(event)


def is_pause(event: Event) -> bool:
    return bool(event["kind"] == "end" and event.get("cause") == "paused")


def note(event: Event) -> str:
    if is_pause(event):
        return f"paused: {event['detail']}"
    fields = {name: number(v) if isinstance(v, float) else v for name, v in event.items()}
    if isinstance(event.get("seconds"), int | float):
        fields["seconds"] = duration(event["seconds"])
    return NOTABLE[event["kind"]].format_map(defaultdict(str, fields))
