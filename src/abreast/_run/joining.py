"""A lead must wait for its followers to start, learn what they can do, and see them out."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from unittest import mock

from abreast._base.errors import UsageError
from abreast._base.order import LOCK
from abreast._base.patching import patched
from abreast._comm.crew import Crew
from abreast._comm.followers import Followers
from abreast._comm.groups import LEAD, SECONDS_TO_JOIN, Groups
from abreast._comm.stream import FollowerLost, Stream
from abreast._run.execution import Ending
from abreast._run.follower import Abilities, Setup
from abreast._run.job import Job
from abreast._run.launch import network_variables
from abreast._run.rendezvous import Meeting, alone
from abreast._torch.settings import after_each_setter

_SECONDS_FOR_OTHER_THREADS = 5


@contextlib.contextmanager
def followers_of(job: Job, crew: Crew, meeting: Meeting | None, ending: Ending) -> Iterator[Followers]:
    stream, process = Stream(crew), os.getpid()
    try:
        meeting = meeting or alone()
        stream.groups = groups = _connect(job, stream, meeting)
        os.register_at_fork(after_in_child=groups.abandon)
        followers, own = Followers(stream, groups, job.description), Abilities.own()
        theirs = [Abilities(*json.loads(meeting.store.get(f"ready-{device}"))) for device in stream.devices]
        followers.have_extension = all(each.extension == own.extension for each in theirs)
        followers.are_alike = bool(job.cards) or all(each.cpu_kernels == own.cpu_kernels for each in theirs)
        # The outlet would keep them for ever.
        with patched(followers, outlet=None), after_each_setter(followers.doubt_settings):
            yield followers
    finally:
        if os.getpid() == process:
            is_held = LOCK.acquire(timeout=_SECONDS_FOR_OTHER_THREADS)  # a daemon thread may be in the middle of a step
            stream.end(ending.status)
            if is_held:
                LOCK.release()


def _connect(job: Job, stream: Stream, meeting: Meeting) -> Groups:
    setup = Setup(meeting.store_address, job.ranks, job.uses_nccl, job.simulate, job.shard and not job.cards)
    stream.crew.instructions.put(pickle.dumps(setup))
    ready = [f"ready-{device}" for device in stream.devices]
    try:
        with patched(stream, stall_seconds=SECONDS_TO_JOIN):  # importing torch from a shared disk can take minutes
            stream.wait_until(lambda: meeting.store.check(ready))
    except FollowerLost:
        raise UsageError(f"the job could not start: {stream.cause}.") from None
    variables = network_variables(meeting.address, has_nodes=len(job.counts) > 1)
    if job.uses_nccl:
        os.environ.update(variables)  # NCCL reads its own when it first connects
    with mock.patch.dict(os.environ, variables):
        return Groups(meeting.store, LEAD, job.ranks, nccl=job.uses_nccl)
