"""The environment variables by which torchrun tells a script its rank. Importing this does not import torch."""

import re
import traceback

from abreast._base.frames import is_users
from abreast._run.cluster import LOOPBACK

# What `torchrun --nproc-per-node 1` sets. Nothing listens at the port.
OF_ONE_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), "1"),
    "ROLE_NAME": "default",
    "MASTER_ADDR": LOOPBACK,
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
}
_SIGNS = re.compile(rf"\b({'|'.join(OF_ONE_RANK)}|torchrun)\b|Default process group has not been initialized")
ADVICE = "abreast: if the script needs torchrun's variables, put --torchrun before its name."


def seems_to_need_launcher(error: BaseException) -> bool:
    """Whether the error, or the script's line that raised it, speaks of torchrun or one of its variables."""
    lines = [each.line or "" for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    return any(map(_SIGNS.search, [str(error), *lines[-1:]]))
