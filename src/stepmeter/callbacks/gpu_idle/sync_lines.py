"""Names a sync by the user's own line, or by the setting of the library that makes it."""

import linecache

from stepmeter.callbacks.stacks import Line, Stack
from stepmeter.records.gpu_idle import Sync

# The end of a module's name, a word near the line, and the setting that removes the sync.
_SETTINGS = (
    ("transformers.trainer", "logging_nan_inf_filter", "logging_nan_inf_filter"),
    ("transformers.trainer", "input_tokens", "include_num_input_tokens_seen"),
    ("transformers.trainer", "tr_loss_scalar", "logging_steps"),
    ("transformers.masking_utils", "", "attention_mask"),
    ("accelerate.data_loader", "send_to_device", "non_blocking"),
    ("logger_connector.result", "prog_bar", "prog_bar"),
    ("logger_connector.logger_connector", "scalar_metrics", "log_every_n_steps"),
    ("torch.amp.grad_scaler", "found_inf", "GradScaler"),
)
_LINES_ABOVE, _LINES_BELOW = 3, 2


def sync_at(stack: Stack, part: str) -> Sync:
    users = next((place for place, line in enumerate(stack) if line.is_users), len(stack))
    libraries = stack[:users]
    setting = next(filter(None, map(_setting_at, libraries)), None)
    # Torch's own frames only carry out the operation.
    inside = next((line for line in libraries if not _is_ours_or_torchs(line)), None)
    if users == len(stack):
        return Sync(str(inside or stack[-1]), part, None, setting)
    return Sync(str(stack[users]), part, inside and str(inside), setting)


def _setting_at(line: Line) -> str | None:
    numbers = range(line.number - _LINES_ABOVE, line.number + _LINES_BELOW + 1)
    for module, word, setting in _SETTINGS:
        if line.module.endswith(module) and any(
            word in linecache.getline(line.file, number) for number in numbers
        ):
            return setting
    return None


def _is_ours_or_torchs(line: Line) -> bool:
    return line.package in ("stepmeter", "torch")
