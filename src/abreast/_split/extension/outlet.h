// The lead's end of the instruction stream: what `Followers.run` and `Mirrors.argument` do, for the usual cases.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/COW.h>
#include <pthread.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>

#include "wire.h"

namespace abreast {

// An instruction in the making.
struct Message {
  Encoder arguments, results;
  size_t result_count = 0;
  at::DimVector changed;
  c10::SmallVector<py::object, 8> held;  // remotes, which must last until it has been sent
  Tensors mirrored;
};

inline bool is_watched(const at::Tensor& whole) {
  const c10::Storage& storage = whole.unsafeGetTensorImpl()->unsafe_storage();
  return storage && storage.resizable() && c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

inline void watch(const at::Tensor& whole) {
  if (!is_watched(whole)) c10::impl::cow::lazy_clone_storage(*whole.storage().unsafeGetStorageImpl());
}

inline bool is_plain_memory(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  bool is_lazy = impl->is_conj() || impl->is_neg() || impl->_is_zerotensor();
  bool is_strided = impl->layout() == c10::kStrided && !impl->is_nested() && !impl->is_quantized();
  return !impl->is_python_dispatch() && !is_lazy && is_strided && impl->has_storage() && !impl->is_meta();
}

inline int64_t number_of(py::handle remote) { return PyLong_AsLongLong(classes->number.of(remote)); }

class Outlet {
 public:
  explicit Outlet(py::object errands)
      : errands_(errands), followers_(errands.attr("followers")), stream_(followers_.attr("stream")),
        mirrors_(followers_.attr("mirrors")), writer_(stream_.attr("crew").attr("instructions")),
        records_(errands.attr("records")), held_(stream_.attr("held")), dropped_(stream_.attr("dropped")),
        drop_(dropped_.attr("append")), numbers_(stream_.attr("numbers")),
        acquire_(errands.attr("order").attr("acquire")), release_(errands.attr("order").attr("release")),
        partial_(py::module_::import("functools").attr("partial")), forget_(records_.attr("pop")),
        most_inline_bytes_(errands.attr("most_inline_bytes").cast<int64_t>()), ring_(writer_) {
    static int registered = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
  }

  // Holds `ORDER`, and pauses the collector as that does.
  class Turn {
   public:
    explicit Turn(const Outlet& outlet) : outlet_(outlet) { call(outlet.acquire_), collects_ = PyGC_Disable(); }
    ~Turn() {
      py::error_scope keep_any_error;
      if (collects_) PyGC_Enable();
      Py_XDECREF(PyObject_CallNoArgs(outlet_.release_.ptr()));
    }

   private:
    const Outlet& outlet_;
    bool collects_;
  };

  bool is_forked() const { return forks_ != own_forks_; }

  // Otherwise Python has something to say, or to add.
  bool is_ready() const {
    bool is_sound = lost_.get(stream_).is_none() && found_by_watch_.get(stream_).is_none();
    return !is_forked() && is_sound && manner_.get(followers_).ptr() == reinterpret_cast<PyObject*>(&PyTuple_Type);
  }

  bool can_repeat() const { return is_ready() && are_alike_.get(followers_).ptr() == Py_True; }

  int64_t constant(py::handle value) const { return call(errands_.attr("constant"), value).cast<int64_t>(); }

  py::object new_remote() const {
    py::object remote = owned(classes->remote_class->tp_alloc(classes->remote_class, 0));
    py::object number = owned(PyIter_Next(numbers_.ptr()));
    classes->number.set(remote, number);
    set_item(held_, owned(PyWeakref_NewRef(remote.ptr(), drop_.ptr())), number);
    return remote;
  }

  // What the storage's record has for these followers, or null.
  PyObject* entire(const at::Tensor& whole) const {
    PyObject* record = is_watched(whole) ? PyDict_GetItem(records_.ptr(), address_of(whole).ptr()) : nullptr;
    return record == nullptr ? nullptr : PyDict_GetItem(record, mirrors_.ptr());
  }

  bool send_entire(const at::Tensor& whole) const { return call(errands_.attr("send_entire"), py::cast(whole)).ptr() == Py_True; }

  void adopt(const at::Tensor& whole, py::handle remote) const {
    py::object address = address_of(whole);
    PyObject* known = PyDict_GetItem(records_.ptr(), address.ptr());
    if (known == nullptr || PyDict_Size(known) != 2 || PyDict_GetItem(known, mirrors_.ptr()) != remote.ptr()) {
      py::dict record;
      py::object storage = py::cast(whole.storage());
      set_item(record, Py_None, owned(PyWeakref_NewRef(storage.ptr(), call(partial_, forget_, address).ptr())));
      set_item(record, mirrors_, remote);
      set_item(records_, address, record);
    }
    watch(whole);
  }

  bool goes_inline(const at::Tensor& whole) const {
    return whole.is_cpu() && std::cmp_less_equal(whole.nbytes(), most_inline_bytes_) && !is_weight(whole);
  }

  // These return false for what only Python can send.

  bool put_whole(Message& message, const at::Tensor& whole) const {
    Encoder& out = message.arguments;
    if (!whole.defined()) return out.put(kNoTensor), true;
    if (!is_plain_memory(whole)) return false;
    if (!whole.numel()) {
      return out.put(kEmpty, whole.scalar_type(), whole.device().type()), out.put_window(whole.sizes(), whole.strides(), 0), true;
    }
    if (whole.unsafeGetTensorImpl()->is_wrapped_number()) {
      return out.put(kNumber, whole.scalar_type()), out.put_data(whole.const_data_ptr(), whole.nbytes()), true;
    }
    PyObject* found = entire(whole);
    if (found == nullptr && goes_inline(whole)) {
      int64_t reach = at::detail::computeStorageNbytes(whole.sizes(), whole.strides(), whole.itemsize());
      if (reach > 16 * most_inline_bytes_) return false;
      out.put(kInline, whole.scalar_type(), whole.requires_grad());
      return out.put_window(whole.sizes(), whole.strides(), 0), out.put_data(whole.const_data_ptr(), reach), true;
    }
    Window window(whole.sizes(), whole.strides(), whole.storage_offset());
    if (found != nullptr && Py_IS_TYPE(found, classes->remote_class) && are_checked_.get(mirrors_).ptr() == Py_False) {
      message.held.push_back(py::reinterpret_borrow<py::object>(found));
    } else {
      py::object answer = call(errands_.attr("mirror"), py::cast(whole));
      if (answer.is_none()) return false;
      auto [remote, stride, offset] = answer.cast<std::tuple<py::object, std::vector<int64_t>, int64_t>>();
      message.held.push_back(remote), window = Window(whole.sizes(), stride, offset);
    }
    if (is_watched(whole)) message.mirrored.push_back(whole);
    out.put(kWindow, number_of(message.held.back()), whole.scalar_type(), whole.requires_grad());
    return out.put_window(window.size, window.stride, window.offset), true;
  }

  bool put_value(Message& message, const c10::IValue& value) const {
    Encoder& out = message.arguments;
    if (value.isTensor()) return put_whole(message, value.toTensor());
    if (value.isInt()) return out.put(kInt, value.toInt()), true;
    if (value.isNone()) return out.put(kNone), true;
    if (value.isBool()) return out.put(kBool, value.toBool()), true;
    if (value.isDouble()) return out.put(kFloat, std::bit_cast<int64_t>(value.toDouble())), true;
    if (value.isDevice()) return out.put(kDevice, value.toDevice().type()), true;
    if (value.isString()) return out.put(kText), out.put_data(value.toStringView().data(), value.toStringView().size()), true;
    if (!value.isList()) return false;
    out.put(kList, value.toListRef().size());
    return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& item) { return put_value(message, item); });
  }

  static bool fits(const Message& message) {
    return message.arguments.bytes.size() + message.results.bytes.size() < Ring::kMostBytes / 2;
  }

  // `cut` is encoded already.
  void send(const Message& message, int64_t op, const Encoder& cut, bool names_line = false) {
    if (doubts_settings_.get(followers_).ptr() == Py_True) call(followers_.attr("send_settings"));
    Encoder body;
    body.put(op, names_line ? line() : 0, c10::GradMode::is_enabled());
    body.append(cut), body.put_all(message.changed);
    body.put(message.result_count), body.append(message.results), body.append(message.arguments);
    write(body);
  }

  void forgive_failure() const {
    py::error_scope keep_any_error;
    Py_XDECREF(PyObject_CallMethod(errands_.ptr(), "forgive_failure", nullptr));
    PyErr_Clear();
  }

 private:
  struct Code {
    py::object object;  // whose address no other may take meanwhile
    bool is_users;
    std::unordered_map<int, int64_t> lines;  // by the place in its bytecode
  };

  static py::object address_of(const at::Tensor& whole) {
    return owned(PyLong_FromVoidPtr(whole.storage().unsafeGetStorageImpl()));
  }

  int64_t line() {
    if (codes_.size() > 4096) codes_.clear();
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      std::shared_ptr<Code> known = codes_[code.ptr()];
      if (!known) {
        bool is_users = call(errands_.attr("in_users_code"), frame).ptr() == Py_True;
        codes_[code.ptr()] = known = std::make_shared<Code>(Code{code, is_users, {}});
      }
      if (known->is_users) {
        int64_t& number = known->lines[PyFrame_GetLasti(raw)];
        return number ? number : number = call(errands_.attr("line")).cast<int64_t>();
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    // On CUDA, backward has a thread of its own, while the script's thread waits at its `backward()`.
    int64_t task = torch::autograd::get_current_graph_task_id();
    if (task < 0 || task != backward_line_.first) backward_line_ = {task, call(errands_.attr("line")).cast<int64_t>()};
    return backward_line_.second;
  }

  void write(const Encoder& body) {
    constexpr Py_ssize_t kMostDropped = 4096;
    int64_t most = sizeof(Ring::Header) + 11 * (1 + kMostDropped) + body.bytes.size();
    if (ring_.mark(Ring::kAsleep).load(std::memory_order_relaxed)) call(writer_.attr("wake"));
    while (ring_.mark(Ring::kWritten) + most > free_until_) {
      int64_t slowest = ring_.place_of(0);
      for (int64_t reader = 1; reader < ring_.readers; ++reader) slowest = std::min<int64_t>(slowest, ring_.place_of(reader));
      free_until_ = slowest + ring_.size;
      if (ring_.mark(Ring::kWritten) + most > free_until_) call(writer_.attr("wait_for_room"), py::int_(most));
    }
    // From here on no Python runs, and so no signal's handler.
    Encoder head;
    Py_ssize_t end = PyList_GET_SIZE(dropped_.ptr()), count = std::min(end, kMostDropped);
    head.put(0, count);
    for (Py_ssize_t at = end - count; at < end; ++at) {
      PyObject* reference = PyList_GET_ITEM(dropped_.ptr(), at);
      PyObject* number = PyDict_GetItem(held_.ptr(), reference);
      head.put(number == nullptr ? 0 : PyLong_AsLongLong(number));
      if (number != nullptr) PyDict_DelItem(held_.ptr(), reference);
    }
    if (count) PyList_SetSlice(dropped_.ptr(), end - count, end, nullptr);
    Ring::Header header{static_cast<uint32_t>(head.bytes.size() + body.bytes.size()), 0};
    int64_t place = ring_.mark(Ring::kWritten);
    char* next = std::copy_n(reinterpret_cast<const char*>(&header), sizeof(header), ring_.at(place));
    std::ranges::copy(body.bytes, std::ranges::copy(head.bytes, next).out);
    ring_.mark(Ring::kWritten).store(place + sizeof(header) + header.message, std::memory_order_release);
  }

  py::object errands_, followers_, stream_, mirrors_, writer_, records_, held_, dropped_, drop_, numbers_;
  py::object acquire_, release_, partial_, forget_;
  int64_t most_inline_bytes_;
  Ring ring_;
  int64_t free_until_ = 0;
  Attribute lost_{"lost"}, found_by_watch_{"found_by_watch"}, manner_{"manner"}, are_alike_{"are_alike"};
  Attribute are_checked_{"are_checked"}, doubts_settings_{"may_settings_have_changed"};
  std::unordered_map<PyObject*, std::shared_ptr<Code>> codes_;
  std::pair<int64_t, int64_t> backward_line_{-1, 0};
  static inline int forks_ = 0;
  int own_forks_ = forks_;
};

}  // namespace abreast
