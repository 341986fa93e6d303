"""Virtual GPUs give C++ only CPU tensors, so they never run the code that a card does. The stand-in does.

It is a library that takes the place of CUDA, cuBLAS, cuDNN and NCCL under a CUDA build of torch. All of torch's own
code then runs, with idle kernels. So it shows errors, collectives, memory and the host's time, and no values.

    STAND_IN_CARDS, STAND_IN_GIB   how many cards the machine has, and the memory of one: 4 and 80
    STAND_IN_SM                    8 for an A100, which is the default, or 9 for an H100
    STAND_IN_FLAGS                 0 makes a flag that is read back false, and not true
    STAND_IN_LOGS                  a folder, where each process lists the cards that it opens, and its collectives
    STAND_IN_FAULT                 "KIND CARD N": after N collectives that card fails: assert, nccl, hang or busy
"""

import functools
import hashlib
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

_SOURCES = Path(__file__).with_name("libraries")
_PACKAGES = Path(sysconfig.get_path("purelib"))
_INCLUDES = [
    _PACKAGES / each for each in ("nvidia/cu13/include", "nvidia/cudnn/include", "triton/backends/nvidia/include")
]
_CALLERS = [
    _PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
]
_REPLACED = re.compile(r"\b(?:__cuda|cuda|cu(?!File)[A-Z]|cublas|cudnn|nccl|nvrtc)\w*")


def is_possible():
    """Whether this Python has a build of torch for CUDA 13."""
    return all(path.exists() for path in (*_INCLUDES, *_CALLERS))


def environment(**settings):
    """The environment for a command that is to run on the stand-in. `cards=2` sets STAND_IN_CARDS."""
    folder = str(_built())
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return {
        **inherited,
        "LD_PRELOAD": f"{folder}/libcuda.so.1",
        "LD_LIBRARY_PATH": folder,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SOURCES.parents[1]), os.environ.get("PYTHONPATH")])),
        # What is compiled for these cards must stay out of the caches of real ones.
        "TRITON_LIBCUDA_PATH": folder,
        "TRITON_HOME": folder,
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "CUDA_CACHE_DISABLE": "1",
        **{f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()},
    }


@functools.cache
def _built():
    digest = hashlib.sha256()
    for path in (*sorted(_SOURCES.iterdir()), _PACKAGES / "torch/version.py"):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "abreast" / f"stand-in-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (last_made := folder / "libnvidia-ml.so.1").exists():
            _compile(folder)
            last_made.symlink_to("libcuda.so.1")
    return folder


def _compile(folder):
    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("cc", "-O1", "-fPIC", "-c", *(f"-I{each}" for each in _INCLUDES), *_SOURCES.glob("*.c"))
    objects = [source.with_suffix(".o").name for source in _SOURCES.glob("*.c")]
    called = set(_REPLACED.findall(run("nm", "--dynamic", "--undefined-only", "--format=just-symbols", *_CALLERS)))
    defined = set(run("nm", "--defined-only", "--format=just-symbols", *objects).split())
    # Every other function that torch takes from those libraries just succeeds.
    (folder / "others.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in sorted(called - defined)))
    linking = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"
    run("cc", *linking, *objects, "others.c", "-o", "libcuda.so.1", "-ldl", "-lpthread")
