#!/usr/bin/env bash
# Installs the committed project as users do, outside the checkout, and runs the first examples.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install() {
    "$python" -m venv "$1"
    "$1/bin/pip" install -q -c "$project/constraints.txt" "$2"
}

lacks() {
    "$1/bin/python" -c "import importlib.util, sys; sys.exit(bool(importlib.util.find_spec('$2')))"
}

first_example() {
    awk '/^```python/ { inside = ++seen == 1; next } /^```/ { inside = 0 } inside' "$project/$1"
}

"$python" -m pip wheel -q --no-deps "git+file://$project"
wheel=$(echo "$work"/stepmeter-*.whl)

install with-lightning "$wheel[lightning]"
lacks with-lightning transformers
first_example README.md > first.py
with-lightning/bin/python first.py
first_example docs/tutorial.md > train.py
with-lightning/bin/python train.py runs/tutorial --workers 2

install with-transformers "stepmeter[transformers] @ git+file://localhost$project"
lacks with-transformers lightning
with-transformers/bin/python "$project/examples/gpt_transformers.py" --steps 20

install bare "$wheel"
lacks bare torch
for run in runs/*; do
    bare/bin/stepmeter summary "$run"
done
echo "All three installs work."
