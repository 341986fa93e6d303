// The Python objects of `_split`, read and made from C++. They stay the only truth: nothing here mirrors their state.
// Every function needs the GIL.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <structmember.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/python_variable.h>

namespace abreast {

inline py::object owned(PyObject* made) {
  if (made == nullptr) {
    python_error error;
    error.persist();  // backward may run on another thread than the one that reports the error
    throw error;
  }
  return py::reinterpret_steal<py::object>(made);
}

template <typename... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* row[] = {nullptr, py::handle(arguments).ptr()...};
  return owned(PyObject_Vectorcall(function.ptr(), row + 1, sizeof...(arguments), nullptr));
}

inline void set_item(py::handle dictionary, py::handle key, py::handle value) {
  if (PyDict_SetItem(dictionary.ptr(), key.ptr(), value.ptr()) < 0) owned(nullptr);
}

// One of a class's `__slots__`.
struct Slot {
  Py_ssize_t offset = 0;

  Slot() = default;
  Slot(py::handle owner, const char* name) {
    py::object member = owner.attr(name);
    TORCH_CHECK(Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type), name, " is not a slot");
    offset = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
  }
  PyObject*& of(py::handle object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset);
  }
  void set(py::handle object, py::handle value) const { Py_XSETREF(of(object), value.inc_ref().ptr()); }
};

// An attribute of an object that has no slots.
struct Attribute {
  py::object name;

  explicit Attribute(const char* text) : name(owned(PyUnicode_InternFromString(text))) {}
  void set(py::handle object, py::handle value) const {
    if (PyObject_SetAttr(object.ptr(), name.ptr(), value.ptr()) < 0) owned(nullptr);
  }
  py::object get(py::handle object) const { return owned(PyObject_GetAttr(object.ptr(), name.ptr())); }
  void add(py::handle object, py::handle amount) const {
    set(object, owned(PyNumber_Add(get(object).ptr(), amount.ptr())));
  }
};

struct Classes {
  PyTypeObject *tensor, *rows, *sum, *remote_class;
  Slot layout, storage, view_parts;
  Slot session, parts, remote, stream;  // of any storage
  Slot bands, origin, copy, exposed, dtype, reduction, total, number;
  Attribute tally{"tally"}, split_work{"split_work"}, split_training{"split_training"}, feeds_work{"feeds_work"};

  Classes(py::handle tensor_class, py::handle rows_class, py::handle sum_class, py::handle remote_class)
      : tensor(type(tensor_class)), rows(type(rows_class)), sum(type(sum_class)), remote_class(type(remote_class)),
        layout(tensor_class, "split_layout"), storage(tensor_class, "split_storage"),
        view_parts(tensor_class, "split_parts"),
        session(rows_class, "session"), parts(rows_class, "parts"),
        remote(rows_class, "remote"), stream(rows_class, "stream"), bands(rows_class, "bands"),
        origin(rows_class, "origin"), copy(rows_class, "copy"), exposed(rows_class, "exposed"),
        dtype(sum_class, "dtype"), reduction(sum_class, "reduction"), total(sum_class, "total"),
        number(remote_class, "number") {}

  static PyTypeObject* type(py::handle kind) { return reinterpret_cast<PyTypeObject*>(kind.inc_ref().ptr()); }
};

inline const Classes* classes = nullptr;  // never freed: operators can run while Python shuts down

// The `SplitTensor` that stands for this tensor, or null.
inline PyObject* split_object(const c10::TensorImpl* tensor) {
  if (!tensor->is_python_dispatch()) return nullptr;
  PyObject* object = tensor->pyobj_slot()->load_pyobj();
  bool is_ours = object != nullptr && PyObject_TypeCheck(object, classes->tensor);
  return is_ours && classes->storage.of(object) != nullptr ? object : nullptr;
}

// The leaf whose gradient autograd is storing, or null.
inline const at::Tensor* storing_leaf() {
  auto node = torch::autograd::get_current_node();
  bool is_storing = node && node->sequence_nr() == UINT64_MAX;  // the mark of `AccumulateGrad`
  return is_storing ? &static_cast<torch::autograd::AccumulateGrad&>(*node).variable : nullptr;
}

inline bool is_weight(const at::Tensor& tensor) {
  PyObject* base = (tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return base != nullptr && PyObject_TypeCheck(base, reinterpret_cast<PyTypeObject*>(ParameterClass));
}

inline bool has_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

struct Window {
  at::DimVector size, stride;
  int64_t offset;

  Window(c10::IntArrayRef size, c10::IntArrayRef stride, int64_t offset) : size(size), stride(stride), offset(offset) {}
  explicit Window(py::handle window) : size(item(window, 0)), stride(item(window, 1)) {
    offset = PyLong_AsLongLong(PyTuple_GET_ITEM(window.ptr(), 2));
  }

 private:
  static at::DimVector item(py::handle window, int at) {
    at::DimVector numbers;
    for (py::handle each : py::handle(PyTuple_GET_ITEM(window.ptr(), at))) numbers.push_back(each.cast<int64_t>());
    return numbers;
  }
};

// As `viewed` and `conformed` in `_base/geometry.py`.

inline at::Tensor view_of(const at::Tensor& memory, const Window& window, caffe2::TypeMeta dtype) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(memory.storage()),
                                                       memory.key_set(), dtype);
  int64_t start = memory.storage_offset() * memory.itemsize() / dtype.itemsize();
  view.unsafeGetTensorImpl()->set_sizes_and_strides(window.size, window.stride, start + window.offset);
  return view;
}

inline at::Tensor conformed(at::Tensor result, const Window& window) {
  if (result.strides().equals(window.stride)) return result;
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    if (window.size[axis] > 1 && result.stride(axis) != window.stride[axis]) {
      return result.new_empty_strided(window.size, window.stride).copy_(result);
    }
  }
  return view_of(result, Window(window.size, window.stride, 0), result.dtype());
}

inline at::Tensor narrowed(const at::Tensor& whole, int64_t axis, int64_t start, int64_t length) {
  Window rows(whole.sizes(), whole.strides(), start * whole.stride(axis));
  rows.size[axis] = length;
  return view_of(whole, rows, whole.dtype());
}

using Tensors = c10::SmallVector<at::Tensor, 4>;

// An operator's results, with each tensor of a list in a place of its own, and an undefined one for anything else.
inline Tensors flattened(c10::ArrayRef<c10::IValue> results) {
  Tensors tensors;
  for (const auto& result : results) {
    for (const auto& item : result.isTensorList() ? result.toListRef() : c10::ArrayRef(result)) {
      tensors.push_back(item.isTensor() ? item.toTensor() : at::Tensor());
    }
  }
  return tensors;
}

inline at::Tensor wrap(c10::Storage memory, c10::DispatchKeySet keys, caffe2::TypeMeta dtype, const Window& window,
                       py::handle layout, py::handle storage, py::handle parts);

// Autograd detaches what it saves, and asks Python to do so without going through the dispatcher.
struct SplitImpl final : c10::TensorImpl {
  using TensorImpl::TensorImpl;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool can_change) const override {
    return shallow_copy_and_detach(c10::VariableVersion(version), can_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool can_change) const override {
    if (is_detached_simply()) {
      py::gil_scoped_acquire gil;
      if (PyObject* object = split_object(this)) {
        auto keys = c10::DispatchKeySet(c10::computeDispatchKey(c10::typeMetaToScalarType(dtype()), c10::kStrided, device()));
        auto alias = wrap(storage_, keys, dtype(), Window(sizes(), strides(), storage_offset()),
                          classes->layout.of(object), classes->storage.of(object), classes->view_parts.of(object));
        alias.unsafeGetTensorImpl()->set_version_counter(std::move(version));
        alias.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(can_change);
        return alias.unsafeReleaseIntrusivePtr();
      }
    }
    return TensorImpl::shallow_copy_and_detach(std::move(version), can_change);
  }

 private:
  bool is_detached_simply() const {
    return !has_dispatch_mode() && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python) && !is_conj() &&
           !is_neg() && version_counter().enabled() && !c10::InferenceMode::is_enabled() && !storing_leaf();
  }
};

inline at::Tensor wrap(c10::Storage memory, c10::DispatchKeySet keys, caffe2::TypeMeta dtype, const Window& window,
                       py::handle layout, py::handle storage, py::handle parts) {
  auto tensor = at::detail::make_tensor<SplitImpl>(std::move(memory), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(window.size, window.stride, window.offset);
  py::object object = owned(THPVariable_Wrap(tensor, classes->tensor));
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  classes->layout.set(object, layout);
  classes->storage.set(object, storage);
  classes->view_parts.set(object, parts);
  return tensor;
}

// What `Layout` says, in C++'s types.
struct Layout {
  py::object object, session, held_as, dtype_object;
  Window window;
  std::vector<Window> windows;  // of each held device's part
  caffe2::TypeMeta dtype;
  c10::Device device;
  c10::DispatchKeySet keys;
  size_t nbytes;

  explicit Layout(py::handle layout)
      : object(py::reinterpret_borrow<py::object>(layout)), session(layout.attr("session")),
        held_as(layout.attr("held_as")), dtype_object(layout.attr("element").attr("dtype")),
        window(layout.attr("window")),
        dtype(c10::scalarTypeToTypeMeta(dtype_object.cast<at::ScalarType>())),
        device(layout.attr("element").attr("device").cast<c10::Device>()),
        keys(c10::computeDispatchKey(dtype.toScalarType(), c10::kStrided, device)),
        nbytes(c10::multiply_integers(window.size) * dtype.itemsize()) {
    for (py::handle each : layout.attr("windows")) windows.emplace_back(each);
  }

  bool is_sum() const { return held_as.is_none(); }
  const Window& window_in(size_t slot) const { return is_sum() ? window : windows[slot]; }

  at::Tensor view_of(const at::Tensor& base, py::handle base_object) const {
    return wrap(base.storage(), keys, dtype, window, object, classes->storage.of(base_object), Py_None);
  }

  // A new dense tensor. Its C++ storage holds no data, and tells which tensors are aliases.
  at::Tensor holding(py::handle storage, py::handle parts) const {
    c10::Storage memory(c10::Storage::use_byte_size_t{}, nbytes, at::DataPtr(nullptr, device),
                        c10::GetAllocator(c10::kMeta), true);
    memory.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
    return wrap(std::move(memory), keys, dtype, window, object, storage, parts);
  }
};

}  // namespace abreast
