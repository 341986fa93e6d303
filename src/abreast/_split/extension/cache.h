// What Python has taught about calls, by their description. The GIL guards it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "objects.h"

namespace abreast {

using Stack = torch::jit::Stack;

// A `torch.ops` overload, looked up once.
struct Operator {
  c10::OperatorHandle handle;
  bool is_followed = false;
};

inline Operator& operator_of(py::handle op) {
  static auto& known = *new std::unordered_map<PyObject*, Operator>;
  auto found = known.find(op.ptr());
  if (found != known.end()) return found->second;
  py::object schema = op.attr("_schema");
  auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(schema.attr("name").cast<std::string>().c_str(),
                                                               schema.attr("overload_name").cast<std::string>().c_str());
  return known.emplace(op.inc_ref().ptr(), Operator{handle}).first->second;
}

// All that a recipe may depend on: at least what a plan's key has.
class Description {
 public:
  c10::SmallVector<int64_t, 64> words;
  c10::SmallVector<py::object, 8> layouts;  // each counts by its address, which no other may take meanwhile
  bool is_usable = true;

  // Above autograd, it also matters which tensors are weights, and what the floats are.
  Description(const c10::OperatorHandle& op, const Stack& stack, bool above_autograd) : above_autograd_(above_autograd) {
    const auto& arguments = op.schema().arguments();
    add(reinterpret_cast<int64_t>(&op.schema()), static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    const c10::IValue* values = stack.data() + stack.size() - arguments.size();
    for (size_t at = 0; at < arguments.size() && is_usable; ++at) {
      describe(values[at]);
      if (values[at].isDouble()) add(values[at] == arguments[at].default_value());  // Python is not given defaults
    }
    is_usable &= above_autograd || !layouts.empty();
  }

 private:
  enum Kind { kNone, kInt, kBool, kFloat, kText, kDevice, kList, kSplit, kWhole, kNumber };
  bool above_autograd_;

  template <typename... Words>
  void add(Words... each) {
    (words.push_back(static_cast<int64_t>(each)), ...);
  }

  void describe(const c10::IValue& value) {
    if (value.isTensor()) {
      describe(value.toTensor());
    } else if (value.isInt()) {
      add(kInt, value.toInt());
    } else if (value.isNone()) {
      add(kNone);
    } else if (value.isBool()) {
      add(kBool, value.toBool());
    } else if (value.isDouble()) {
      add(kFloat, above_autograd_ ? std::bit_cast<int64_t>(value.toDouble()) : value.toDouble() == 0);
    } else if (value.isList()) {
      add(kList, value.toListRef().size());
      for (const auto& item : value.toListRef()) describe(item);
    } else if (value.isDevice()) {
      add(kDevice, value.toDevice().type(), value.toDevice().index());
    } else if (value.isString()) {
      add(kText, value.toStringView().size());
      for (char letter : value.toStringView()) add(letter);
    } else {
      is_usable = false;
    }
  }

  void describe(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(kNone);
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (PyObject* object = split_object(impl)) {
      layouts.push_back(py::reinterpret_borrow<py::object>(classes->layout.of(object)));
      add(kSplit, reinterpret_cast<int64_t>(layouts.back().ptr()));
    } else if (impl->is_python_dispatch() || impl->layout() != c10::kStrided || impl->is_nested() ||
               impl->is_quantized() || impl->has_symbolic_sizes_strides()) {
      is_usable = false;
      return;
    } else if (impl->is_wrapped_number()) {
      bool is_int = tensor.scalar_type() == at::kLong;
      return add(kNumber, tensor.scalar_type(), is_int ? *static_cast<const int64_t*>(impl->data()) : 0);
    } else {
      add(kWhole, tensor.scalar_type(), impl->device().type(), impl->device().index(), impl->dim());
      words.append(impl->sizes().begin(), impl->sizes().end());
      words.append(impl->strides().begin(), impl->strides().end());
    }
    if (above_autograd_) add(is_weight(tensor));
  }
};

// A call that misses goes to Python, which may then `learn` a lesson for it.
template <typename Lesson>
class Cache {
 public:
  std::shared_ptr<const Lesson> find(const Description& call) {
    auto found = call.is_usable ? known_.find(bytes(call)) : known_.end();
    if (found == known_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.lesson;
  }

  // Marks the call that Python is handling on this thread.
  class Asking {
   public:
    Asking(const c10::OperatorHandle& op, const Description* call) : op_(op), call_(call), outer_(current_) {
      current_ = this;
    }
    ~Asking() { current_ = outer_; }

   private:
    friend Cache;
    const c10::OperatorHandle& op_;
    const Description* call_;
    Asking* outer_;
  };

  template <typename... Arguments>
  void learn(const c10::OperatorHandle& op, const Arguments&... arguments) {
    if (current_ == nullptr || current_->op_ != op || current_->call_ == nullptr || !current_->call_->is_usable) return;
    const Description& call = *std::exchange(current_->call_, nullptr);
    Known known{std::make_shared<const Lesson>(arguments...), {call.layouts.begin(), call.layouts.end()}, ++clock_};
    known_.emplace(bytes(call), std::move(known));
  }

  size_t size() const { return known_.size(); }

  // Keeps so many of those that were used last.
  void forget(size_t kept = 0) {
    std::vector<uint64_t> uses;
    for (const auto& each : known_) uses.push_back(each.second.last_use);
    std::ranges::sort(uses, std::greater());
    Map dropped;  // freeing its objects can run Python, which must find the cache in order
    for (auto each = known_.begin(); kept < uses.size() && each != known_.end();) {
      each->second.last_use <= uses[kept] ? void(dropped.insert(known_.extract(each++))) : void(++each);
    }
  }

 private:
  struct Known {
    std::shared_ptr<const Lesson> lesson;
    std::vector<py::object> layouts;
    uint64_t last_use;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Map = std::unordered_map<std::string, Known, Hash, std::equal_to<>>;

  static std::string_view bytes(const Description& call) {
    return {reinterpret_cast<const char*>(call.words.data()), call.words.size() * sizeof(int64_t)};
  }

  static inline thread_local Asking* current_ = nullptr;
  Map known_;
  uint64_t clock_ = 0;
};

inline c10::RegistrationHandleRAII install(const c10::OperatorHandle& op, c10::DispatchKey key, c10::KernelFunction kernel) {
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);  // torch warns that a kernel is overridden
  return c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel), std::nullopt, nullptr,
                                                   "abreast");
}

// A kernel that stands in front of the one which an operator had at a key.
template <typename Kernel>
c10::RegistrationHandleRAII stand_in_front(const c10::OperatorHandle& op, c10::DispatchKey key) {
  auto kernel = std::make_unique<Kernel>(op.getComputedKernelForDispatchKey(key));
  return install(op, key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)));
}

}  // namespace abreast
