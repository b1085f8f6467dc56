"""Starts the emulator in each Python process that has this directory on its PYTHONPATH."""

import os
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
try:
    from tests import cuda_emulator

    cuda_emulator.start()
except Exception:
    # Python would print one line and continue without GPUs.
    traceback.print_exc()
    os._exit(1)
del sys.path[0]
