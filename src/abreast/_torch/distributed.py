"""The private torch APIs beneath a script's own process groups and DistributedDataParallel."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import c10d_logger, distributed_c10d
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel import distributed as ddp_module

from abreast import _torch
from abreast._base.patching import around, patched, wrapped
from abreast._torch.calling import never_compile_alone

_c10d: Any = torch._C._distributed_c10d
# A call meets the first before any tensor subclass or dispatch mode sees it. Any other call meets the second.
_KEYS_OF_EVERY_CALL = "PythonTLSSnapshot", "BackendSelect"

# Process groups


@contextmanager
def making_groups_without_sockets(before: Callable[[int], None]) -> Iterator[None]:
    """Give every new process group torch's fake backend, under the name of the one that was asked for.

    `before` is told the group's size. That backend leaves some results unset, so see `answering_collectives`.
    """

    def make(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)

        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        before(given["group_size"])
        changes = {"group_size": 1, "group_rank": 0, "backend": dist.Backend("fake")}
        group, store = stock(**given | changes | {"backend_options": None, "device_id": None})
        distributed_c10d._world.pg_map[group] = given["backend"], store
        return group, store

    with (
        wrapped(distributed_c10d, _new_process_group_helper=around(make)),
        # These two go by the name. In a build without NCCL the first would warn, and the second would hide any error.
        patched(distributed_c10d, _get_default_timeout=lambda backend: dist.default_pg_timeout),
        patched(c10d_logger, _get_msg_dict=lambda *_, **__: {}),
    ):
        yield


def in_place_of_rendezvous(
    meet: Callable[[str, int, int], tuple[dist.Store, int, int]],
) -> AbstractContextManager[None]:
    """Have `init_process_group` get its store, rank and world size from `meet(url, rank, world_size)`."""
    return patched(distributed_c10d, rendezvous=lambda url, rank, size, **_: iter([meet(url, rank, size)]))


@contextmanager
def answering_collectives(answer: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Carry out every collective by `answer`, which takes its arguments by name and returns the tensors it wrote."""

    def handle(schema: Any, /, *args: Any) -> Any:
        given = dict(zip((each.name for each in schema.arguments), args, strict=False))
        if "reduce_op" in given:
            given["reduce_op"] = dist.ReduceOp.RedOpType(given["reduce_op"].op())
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(answer(given))
        work = _c10d._create_work_from_future(future).boxed()
        return (None, work, (args[0], work))[len(schema.returns)]

    with ExitStack() as stack:
        for op, schema in _operators_of("c10d"):
            if "ProcessGroup" in str(schema):
                for key in _KEYS_OF_EVERY_CALL:
                    stack.enter_context(_torch.intercepting_also(op, functools.partial(handle, schema), key=key))
        yield


@contextmanager
def answering_functional_collectives(answer: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Give `answer(input)` for each result of the collectives that compiled graphs call, which make new tensors."""

    def handle(inputs: Any, *_: object) -> Any:
        return _torch.tree_map_only(Tensor, answer, inputs)

    key = _KEYS_OF_EVERY_CALL[0]
    with ExitStack() as stack:
        for op, schema in _operators_of("_c10d_functional", "_c10d_functional_autograd"):
            names = [each.name for each in schema.arguments]
            if names[0].startswith("input") and "group_name" in names and not schema.is_mutable:
                stack.enter_context(_torch.intercepting_also(op, handle, key=key))
        wait = torch.ops._c10d_functional.wait_tensor.default
        stack.enter_context(_torch.intercepting_also(wait, lambda result: result, key=key))
        yield


def _operators_of(*namespaces: str) -> Iterator[tuple[Any, Any]]:
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace in namespaces:
            yield getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default"), schema


# DistributedDataParallel


class _Idle:
    """Stands for DDP's reducer and its logger. Every method does nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        return SimpleNamespace(strs_map={}, ints_map={})


@contextmanager
def ddp_without_reducer() -> Iterator[None]:
    """Have DDP only call its module, as there is nobody to average with. Its buckets would need every gradient whole.

    A communication hook can change the gradients, so a wrapper that is given one gets its reducer after all.
    """
    ddp_class: Any = DistributedDataParallel
    make_reducer, stock_forward = ddp_class._ddp_init_helper, ddp_class.forward

    def make_none(ddp: Any, *_: object) -> None:
        ddp.reducer = ddp.logger = _Idle()

    def register_hook(stock: Callable[..., None], /, ddp: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(ddp.reducer, _Idle):
            weights, are_sparse = ddp._build_params_for_reducer()
            make_reducer(ddp, weights, are_sparse, ddp._build_debug_param_to_name_mapping(weights), ddp.static_graph)
            if ddp.static_graph:
                ddp.reducer._set_static_graph()
        stock(ddp, *args, **kwargs)

    @never_compile_alone
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if not isinstance(getattr(self, "reducer", None), _Idle):
            return stock_forward(self, *inputs, **kwargs)
        if self.device_ids:
            (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, torch.device(self.device_type, self.device_ids[0]), False)
        return self.module(*inputs, **kwargs)

    def skip(*_: object, **__: object) -> None:
        """One rank has nobody to compare its weights with, or to send them to."""

    with (
        patched(ddp_class, _ddp_init_helper=make_none, forward=forward),
        wrapped(ddp_class, register_comm_hook=around(register_hook), _register_builtin_comm_hook=around(register_hook)),
        patched(ddp_module, _verify_param_shape_across_processes=skip, _sync_module_states=skip),
    ):
        yield
