"""usage: python -m tests.cuda_emulator SCRIPT [ARGS]
       python -m tests.cuda_emulator -m MODULE [ARGS]

Runs a Python script, a module or an executable such as .ci/gpu, as if this machine had two GPUs."""

import os
import sys

from tests import cuda_emulator

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    sys.exit(__doc__)
if not cuda_emulator.is_running() and (reason := cuda_emulator.get_unavailable_reason()):
    sys.exit(f"Cannot start: {reason}.")

os.environ.update(cuda_emulator.get_child_environment())
command = sys.argv[1:]
if command[0].endswith(".py") or not (os.path.isfile(command[0]) and os.access(command[0], os.X_OK)):
    command.insert(0, sys.executable)
os.execv(command[0], command)
