// Where a weight meets an input that is split already, the handlers of `_split/entry.py` only count the work.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "recipes.h"

namespace abreast {

struct EntryRecipe {
  py::object session, work;

  EntryRecipe(py::object session, py::object work) : session(session), work(work) {}
};

inline Cache<EntryRecipe>& entry_recipes = *new Cache<EntryRecipe>;
inline constexpr auto kEntryKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct EntryKernel final : c10::OperatorKernel {
  c10::SafeKernelFunction handler;

  explicit EntryKernel(c10::SafeKernelFunction handler) : handler(std::move(handler)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    py::gil_scoped_acquire gil;
    Description call(op, *stack, true);
    call.is_usable &= is_following && !keys.has(c10::DispatchKey::Tracer) &&
                      !keys.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
    auto recipe = entry_recipes.find(call);
    if (!recipe) {
      Cache<EntryRecipe>::Asking asking(op, &call);
      return handler.callBoxed(op, keys, stack);
    }
    {
      py::gil_scoped_release others_may_run;
      c10::impl::ExcludeDispatchKeyGuard not_intercepting(kEntryKey);
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kEntryKey), stack);
    }
    for (const auto& result : torch::jit::last(*stack, op.schema().returns().size())) {
      if (result.isTensor() && result.toTensor().defined()) return count(*recipe, result);
    }
  }

  static void count(const EntryRecipe& recipe, const c10::IValue& first) {
    PyObject* object = split_object(first.unsafeToTensorImpl());
    if (object == nullptr || !PyObject_IsTrue(recipe.work.ptr())) return;
    py::object tally = classes->tally.get(recipe.session);
    classes->split_work.add(tally, recipe.work);
    bool is_training = c10::GradMode::is_enabled() || torch::autograd::get_current_graph_task_id() >= 0;
    if (is_training) classes->split_training.add(tally, recipe.work);
    PyObject* storage = classes->storage.of(object);
    if (Py_IS_TYPE(storage, classes->rows) && classes->origin.of(storage) != Py_None) {
      classes->feeds_work.set(classes->origin.of(storage), Py_True);
    }
  }
};

}  // namespace abreast
