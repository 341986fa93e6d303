"""`python tests/stand_in COMMAND ...` runs a command on the stand-in: `python tests/stand_in abreast run x.py`."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

import stand_in  # noqa: E402

if not sys.argv[1:]:
    sys.exit(__doc__)
if not stand_in.is_possible():
    sys.exit(f"The stand-in needs a build of torch for CUDA 13, and {sys.executable} has none.")
environment = stand_in.environment()
environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
if "CUDA_VISIBLE_DEVICES" in os.environ:
    environment["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
os.execvpe(sys.argv[1], sys.argv[1:], environment)
