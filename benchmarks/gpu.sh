#!/usr/bin/env bash
# The GPU's tests and figures, against their targets: benchmarks/gpu.sh FOLDER [NAME...]. See gpu.py.
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
[ -z "${VIRTUAL_ENV:-}" ] && "$python" -c "" 2>/dev/null || python=$(command -v python || command -v python3)
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m benchmarks.gpu "$@"
