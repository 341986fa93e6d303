"""Every attribute of `torch.Tensor` is classed by how it reaches a tensor's values. A new one fails here."""

import torch

from abreast._split.tensor import SplitTensor
from abreast._split.wrapper import WrapperTensor

# The wrapper has the whole tensor's sizes, flags and autograd state, and these touch nothing else.
METADATA = """
    __annotations__ __array_priority__ __class__ __delattr__ __delitem__ __dict__ __dir__ __dlpack_device__ __doc__
    __firstlineno__ __getattribute__ __getstate__ __hash__ __init__ __init_subclass__ __len__ __module__ __new__
    __setattr__ __sizeof__ __static_attributes__ __subclasshook__ __weakref__ _backward_hooks _base _cdata
    _clear_non_serializable_cached_data _fix_weakref _grad _grad_fn _has_symbolic_sizes_strides _is_view
    _post_accumulate_grad_hooks _python_dispatch _update_names _use_count dim_order dtype grad_dtype grad_fn has_names
    is_cpu is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr
    is_vulkan is_xla is_xpu itemsize layout name names nbytes ndim ndimension nelement register_hook
    register_post_accumulate_grad_hook requires_grad shape storage_type volatile __slotnames__
"""
THROUGH_OPERATORS = """
    H T __abs__ __add__ __array_wrap__ __bool__ __complex__ __div__ __eq__ __float__ __floordiv__ __ge__ __gt__
    __iadd__ __idiv__ __ifloordiv__ __imod__ __imul__ __index__ __int__ __invert__ __ipow__ __isub__ __iter__
    __itruediv__ __le__ __long__ __lt__ __matmul__ __mod__ __mul__ __ne__ __neg__ __nonzero__ __pos__ __pow__ __radd__
    __rand__ __rdiv__ __reversed__ __rfloordiv__ __rlshift__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rrshift__
    __rsub__ __rtruediv__ __rxor__ __setitem__ __sub__ __truediv__ _rev_view_func_unsafe _view_func _view_func_unsafe
    bfloat16 bool byte cdouble cfloat char cholesky double float half int ipu long lu module_load mtia new new_tensor
    qr short to_sparse_coo type unique xpu
"""
THROUGH_OUR_OWN = """
    __array__ __cuda_array_interface__ __reduce__ __setstate__ __str__ _reduce_ex_internal _typed_storage is_shared
    _make_subclass share_memory_ storage
"""
TAKE_NO_SPLIT_TENSOR = "_dtensor__new__ _make_wrapper_subclass"
RAISE = "eig lstsq reinforce solve symeig"


def is_an_operator(name):
    return isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket)


def test_every_attribute_is_classed():
    classed = " ".join([METADATA, THROUGH_OPERATORS, THROUGH_OUR_OWN, TAKE_NO_SPLIT_TENSOR, RAISE]).split()
    assert len(classed) == len(set(classed))
    unknown = set(dir(torch.Tensor)) - set(classed) - {*vars(SplitTensor), *vars(WrapperTensor)}
    assert [name for name in unknown if not is_an_operator(name)] == []
