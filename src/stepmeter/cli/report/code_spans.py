"""Finds the code in a sentence of advice, so that the report can set it in code type."""

import re

_CODE = re.compile(
    r"""(
    nvidia-smi(?:[ ]-\w)+[ ][A-Z,]+
    | (?<![\w.])\.?[A-Za-z_][\w.]*\((?:[^()]|\([^()]*\))*\)  # A call.
    | \b[A-Za-z_]\w*=(?:"[^"]*"|\{[^}]*\}|[\w.:+-]*\w)        # A setting.
    | [\w./-]+\.py:\d+
    | \b[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+\b
    )""",
    re.VERBOSE,
)


def code_spans(text: str) -> list[str]:
    """Split advice into alternating prose and code, starting with prose, which may be empty."""
    return _CODE.split(text)
