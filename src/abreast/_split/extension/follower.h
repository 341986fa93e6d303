// A follower's end of the instruction stream. Its table stays that of `_comm/interpreter.py`, as does every failure.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <bit>

#include "cache.h"
#include "wire.h"

namespace abreast {

class Follower {
 public:
  Follower(py::object interpreter, py::object reader, int64_t device)
      : interpreter_(interpreter), table_(interpreter.attr("table")), unwritten_(interpreter.attr("unwritten")),
        ring_(reader), reader_(reader.attr("index").cast<size_t>()), device_(device) {}

  void operator()() {
    std::atomic<int64_t>& own = ring_.place_of(reader_);
    for (int64_t place = own; place != ring_.mark(Ring::kWritten); own.store(place, std::memory_order_release)) {
      Ring::Header header;
      std::memcpy(&header, ring_.at(place), sizeof(header));
      const char* message = ring_.at(place) + sizeof(header);
      if (!header.message || message[0]) return;
      carry_out(Decoder(message + 1));
      place += sizeof(header) + header.message;
    }
  }

 private:
  struct Spoiled {
    py::object fault;
  };
  struct Result {
    int64_t number;  // 0 if it is not kept
    std::optional<Window> window;
  };
  using Results = c10::SmallVector<Result, 4>;

  void carry_out(Decoder in) {
    for (int64_t number : in.numbers()) {
      if (PyDict_DelItem(table_.ptr(), py::int_(number).ptr()) < 0) PyErr_Clear();
    }
    int64_t op = in.number(), line = in.number(), grad = in.number();
    repeats_ = in.number(), bounds_ = in.numbers();
    at::DimVector changed = in.numbers();
    Results results(in.number());
    for (Result& result : results) result = read_result(in);
    PyDict_Clear(unwritten_.ptr());
    c10::GradMode::set_enabled(grad);
    py::object cause;
    try {
      const c10::OperatorHandle& handle = operator_of(held(op)).handle;
      Stack stack;
      stack.reserve(handle.schema().arguments().size());
      for (const auto& argument : handle.schema().arguments()) stack.push_back(read(in, argument.type()));
      {
        py::gil_scoped_release others_may_run;
        handle.callBoxed(stack);
      }
      return keep(results, stack);
    } catch (const Spoiled& spoiled) {
      cause = spoiled.fault;
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      cause = py::error_already_set().value();
    }
    py::list made;
    for (const Result& result : results) {
      if (result.number) made.append(result.number);
    }
    py::object name = py::str(py::getattr(table_[py::int_(op)], "overloadpacket", py::none()));
    interpreter_.attr("spoil")(cause, name, table_.attr("get")(line), made, std::vector(changed.begin(), changed.end()));
  }

  py::handle held(int64_t number) const {
    PyObject* value = PyDict_GetItem(table_.ptr(), py::int_(number).ptr());
    TORCH_CHECK(value != nullptr, "abreast: an instruction names what its follower does not hold");
    if (PyTuple_Check(value)) throw Spoiled{py::reinterpret_borrow<py::object>(value)};
    return value;
  }

  int64_t rows() const { return bounds_[device_ + 1] - bounds_[device_]; }

  // As `local_window` in `_base/geometry.py`.
  Window read_rows(Decoder& in) const {
    Window window = in.window();
    int64_t axis = in.number(), period = bounds_.back() * window.stride[axis], width = rows() * window.stride[axis];
    window.size[axis] = repeats_ * rows();
    for (int64_t& step : window.stride) step = step % period ? step : step / period * width;
    window.offset = window.offset / period * width + window.offset % period;
    return window;
  }

  Result read_result(Decoder& in) const {
    int64_t number = in.number(), tag = in.number();
    return {number, tag == kRows ? read_rows(in) : tag == kWindow ? in.window() : std::optional<Window>()};
  }

  c10::IValue read(Decoder& in, const c10::TypePtr& type) const {
    switch (int64_t tag = in.number()) {
      case kNone: return {};
      case kInt: return in.number();
      case kBool: return in.number() != 0;
      case kFloat: return std::bit_cast<double>(in.number());
      case kText: return std::string(in.data());
      case kDevice: return c10::Device(static_cast<c10::DeviceType>(in.number()));  // a follower has one card
      case kOwnLength: return repeats_ * rows();
      case kList: {
        const auto& list = type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
        c10::impl::GenericList items(list->containedType(0));
        for (int64_t left = in.number(); left; --left) items.push_back(read(in, list->containedType(0)));
        return items;
      }
      default: return read_tensor(in, tag);
    }
  }

  at::Tensor read_tensor(Decoder& in, int64_t tag) const {
    if (tag == kNoTensor) return {};
    if (tag == kEmpty) {
      auto options = at::dtype(static_cast<at::ScalarType>(in.number()));
      options = options.device(static_cast<c10::DeviceType>(in.number()));
      Window window = in.window();
      return at::empty_strided(window.size, window.stride, options);
    }
    if (tag == kNarrowed) {
      int64_t axis = in.number();
      at::Tensor whole = read_tensor(in, in.number());
      return narrowed(whole, axis, bounds_[device_], rows());
    }
    at::Tensor memory;
    if (tag != kNumber && tag != kInline) memory = THPVariable_Unpack(held(in.number()).ptr());
    if (tag == kAsHeld) return memory;
    if (tag == kTerm) return view_of(memory, in.window(), memory.dtype());
    auto dtype = c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(in.number()));
    if (tag == kRows) return view_of(memory, read_rows(in), dtype);
    if (tag == kNumber) {
      at::Tensor number = view_of(copy_of(in.data()), Window({}, {}, 0), dtype);
      number.unsafeGetTensorImpl()->set_wrapped_number(true);
      return number;
    }
    bool requires_grad = in.number();
    Window window = in.window();
    at::Tensor whole = view_of(tag == kInline ? copy_of(in.data()) : memory, window, dtype);
    // Some kernels work out what their backward needs only if an argument requires a gradient.
    return requires_grad ? whole.set_requires_grad(true) : whole;
  }

  static at::Tensor copy_of(std::string_view data) {
    at::Tensor memory = at::detail::empty_cpu({static_cast<int64_t>(data.size())}, at::kByte);
    std::memcpy(memory.mutable_data_ptr(), data.data(), data.size());
    return memory;
  }

  void keep(const Results& results, const Stack& stack) const {
    auto made = results.empty() ? Tensors() : flattened(stack);
    TORCH_CHECK(made.size() >= results.size(), "abreast: a kernel gave fewer results than on the lead");
    for (size_t at = 0; at < results.size(); ++at) {
      const auto& [number, window] = results[at];
      if (!number) continue;
      TORCH_CHECK(made[at].defined(), "abreast: a kernel left out a result that it gave on the lead");
      at::Tensor part = window ? conformed(std::move(made[at]), *window) : std::move(made[at]);
      set_item(table_, py::int_(number), owned(THPVariable_Wrap(std::move(part))));
    }
  }

  py::object interpreter_;
  py::dict table_, unwritten_;
  Ring ring_;
  size_t reader_;
  int64_t device_, repeats_ = 1;
  at::DimVector bounds_;
};

}  // namespace abreast
