// What `_split/repeats.py` does: followers repeat an operator whose tensors they have mirrors of.
#pragma once

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "recipes.h"

namespace abreast {

inline constexpr auto kRepeatKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

template <typename Visit>
void for_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) for_tensors(item, visit);
  } else if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  }
}

inline bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

inline void ask_to_write(const at::Tensor& tensor) {
  if (is_plain_memory(tensor) && is_watched(tensor)) tensor.storage().mutable_data();
}

// A repeated call keeps its mirrors. To unmark each tensor of its lists and mark it again would double its cost.
inline thread_local bool is_repeating = false;

// As `_ask_first` in `_comm/copies.py`.
struct AskingKernel final : c10::OperatorKernel {
  c10::DispatchKey key;

  explicit AskingKernel(c10::DispatchKey key) : key(key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto& arguments = op.schema().arguments();
    for (size_t at = 0; at < arguments.size(); ++at) {
      const auto& value = torch::jit::peek(*stack, at, arguments.size());
      if (is_written(arguments[at]) && !(is_repeating && value.isList())) for_tensors(value, ask_to_write);
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  }
};

class RepeatKernel final : public c10::OperatorKernel {
 public:
  RepeatKernel(std::shared_ptr<Outlet> outlet, py::handle op, bool is_factory)
      : outlet_(std::move(outlet)), op_(op), is_factory_(is_factory) {
    no_cut_.put(1, 0);
  }

  ~RepeatKernel() override {
    py::gil_scoped_acquire gil;
    outlet_.reset();
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRepeatKey);
    auto given = torch::jit::last(*stack, op.schema().arguments().size());
    // Autocast will call it again, after casts that are repeated too.
    if (!is_as_written() || keys.has_any(c10::autocast_dispatch_keyset) || !may_repeat(given) || !repeat(op, keys, *stack)) {
      op.redispatchBoxed(keys, stack);
    }
  }

 private:
  bool is_as_written() const {
    using Key = c10::DispatchKey;
    auto local = c10::impl::tls_local_dispatch_key_set();
    c10::DispatchKeySet transforms({Key::Tracer, Key::VmapMode, Key::FuncTorchDynamicLayerFrontMode, Key::Functionalize});
    bool is_within_kernel = local.excluded_.has(Key::ADInplaceOrView) && !is_factory_;
    return is_following && !is_within_kernel && !local.included_.has_any(transforms) && !has_dispatch_mode();
  }

  // It needs no GIL.
  bool may_repeat(c10::ArrayRef<c10::IValue> given) const {
    bool is_usual = !outlet_->is_forked(), has_watched = false;
    std::optional<c10::Device> home;
    auto lies_on = [&](c10::Device device) { is_usual &= (home = home.value_or(device)) == device; };
    for (const auto& value : given) {
      if (value.isDevice()) lies_on(value.toDevice());
      for_tensors(value, [&](const at::Tensor& tensor) {
        if (!(is_usual = is_usual && is_plain_memory(tensor) && tensor.numel())) return;
        has_watched |= is_watched(tensor);
        if (tensor.dim() || !tensor.is_cpu() || &value == given.begin()) lies_on(tensor.device());
      });
    }
    return is_usual && has_watched;
  }

  bool is_worth_it(c10::ArrayRef<c10::IValue> given) const {
    size_t mirrored = 0, lacking = 0;
    Tensors to_send;
    for (const auto& value : given) {
      for_tensors(value, [&](const at::Tensor& tensor) {
        if (outlet_->entire(tensor) != nullptr) {
          mirrored += std::min(tensor.nbytes(), tensor.storage().nbytes());
        } else if (!outlet_->goes_inline(tensor)) {
          lacking += tensor.storage().nbytes(), to_send.push_back(tensor);
        }
      });
    }
    return 2 * lacking < mirrored && std::ranges::all_of(to_send, [&](const auto& each) { return outlet_->send_entire(each); });
  }

  bool repeat(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
    py::gil_scoped_acquire gil;
    if (!outlet_->can_repeat()) return false;
    c10::impl::ExcludeDispatchKeyGuard not_again(kRepeatKey);
    Outlet::Turn turn(*outlet_);
    const auto& arguments = op.schema().arguments();
    auto given = torch::jit::last(stack, arguments.size());
    if (!is_worth_it(given)) return false;
    Message message;
    c10::SmallVector<std::pair<at::Tensor, py::object>, 4> mirrored;
    auto unless_sent = c10::make_scope_exit([&] { std::ranges::for_each(std::views::keys(mirrored), ask_to_write); });
    for (size_t at = 0; at < given.size(); ++at) {
      if (!outlet_->put_value(message, given[at])) return false;
      if (!is_written(arguments[at])) continue;
      for_tensors(given[at], [&](const at::Tensor& tensor) {
        PyObject* remote = outlet_->entire(tensor);
        if (remote == nullptr || !Py_IS_TYPE(remote, classes->remote_class)) return ask_to_write(tensor);
        mirrored.emplace_back(tensor, py::reinterpret_borrow<py::object>(remote));
        message.changed.push_back(number_of(remote));
      });
    }
    if (!Outlet::fits(message)) return false;
    {
      py::gil_scoped_release others_may_run;
      auto afterwards = c10::make_scope_exit([before = std::exchange(is_repeating, true)] { is_repeating = before; });
      op.redispatchBoxed(keys, &stack);
    }
    const auto& returns = op.schema().returns();
    bool has_results = !returns.empty() && !returns[0].alias_info();
    for (at::Tensor& result : has_results ? flattened(torch::jit::last(stack, returns.size())) : Tensors()) {
      bool fills_storage = result.defined() && is_plain_memory(result) && result.numel() && result.nbytes() == result.storage().nbytes();
      if (fills_storage) mirrored.emplace_back(std::move(result), outlet_->new_remote());
      message.results.put(fills_storage ? number_of(mirrored.back().second) : 0, kAsHeld), ++message.result_count;
    }
    if (!op_number_) op_number_ = outlet_->constant(op_);
    outlet_->send(message, op_number_, no_cut_);
    for (const auto& [tensor, remote] : mirrored) outlet_->adopt(tensor, remote);
    unless_sent.release();
    std::ranges::for_each(message.mirrored, watch);  // as `only_reading` in `_comm/copies.py` does
    ++recipes_followed;
    return true;
  }

  std::shared_ptr<Outlet> outlet_;
  py::handle op_;  // `operator_of` holds it
  int64_t op_number_ = 0;
  bool is_factory_;
  Encoder no_cut_;
};

}  // namespace abreast
