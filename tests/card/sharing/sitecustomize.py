"""With this folder on PYTHONPATH, `abreast run -n N` puts all its ranks on the first card, and still uses NCCL.

NCCL refuses two ranks on one card of one host. Each process therefore claims to be a host of its own, and they talk
over loopback. That shows whether abreast's calls are right, and nothing about speed.
"""

import os

from abreast._run import job, launch

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
_start_crew = launch.start_crew
launch.place_devices = lambda wanted, *_, **__: (wanted, (0,) * wanted)
launch.start_crew = lambda counts, *_, **__: _start_crew(counts, 0, (0,) * counts[0])
job.Job.uses_nccl = property(lambda self: self.ranks > 1)
