// The extension's functions. `Extension` in `__init__.py` says what each does.
#include <pybind11/stl.h>

#include "entries.h"
#include "follower.h"
#include "repeats.h"

namespace abreast {

static void learn(py::handle op, py::handle recipe, py::object stored, py::object stream, std::shared_ptr<Outlet> outlet) {
  Operator& known = operator_of(op);
  if (!std::exchange(known.is_followed, true)) {
    // It stays: this very call is inside the kernel that it replaces. Without recipes it only passes calls on.
    new c10::RegistrationHandleRAII(stand_in_front<RecipeKernel>(known.handle, c10::DispatchKey::Python));
  }
  recipes.learn(known.handle, op, recipe, stored, stream, outlet);
}

static py::capsule front_entry(py::handle op) {
  auto* registration = new c10::RegistrationHandleRAII(stand_in_front<EntryKernel>(operator_of(op).handle, kEntryKey));
  return py::capsule(registration, [](void* each) { delete static_cast<c10::RegistrationHandleRAII*>(each); });
}

// The kernels stay for as long as the result lives.
template <typename Make>
static py::capsule installed(py::iterable ops, c10::DispatchKey key, const Make& make) {
  using Registrations = std::vector<c10::RegistrationHandleRAII>;
  auto* registrations = new Registrations;
  py::capsule holder(registrations, [](void* each) { delete static_cast<Registrations*>(each); });
  for (py::handle op : ops) {
    registrations->push_back(install(operator_of(op).handle, key, c10::KernelFunction::makeFromBoxedFunctor(make(op))));
  }
  return holder;
}

static py::capsule repeat(std::shared_ptr<Outlet> outlet, py::dict ops) {
  auto make = [&](py::handle op) { return std::make_unique<RepeatKernel>(outlet, op, ops[op].cast<bool>()); };
  return installed(ops, kRepeatKey, make);
}

PYBIND11_MODULE(abreast_extension, module) {
  py::class_<Outlet, std::shared_ptr<Outlet>>(module, "outlet").def(py::init<py::object>()).def("repeat", repeat);
  py::class_<Follower>(module, "follower")
      .def(py::init<py::object, py::object, int64_t>())
      .def("__call__", &Follower::operator());
  module.def("connect", [](py::handle tensor, py::handle rows, py::handle sum, py::handle remote) {
    classes = new Classes(tensor, rows, sum, remote);
  });
  module.def("ask_before_writing", [](const std::string& name, py::iterable ops) {
    c10::DispatchKey key = c10::parseDispatchKey(name);
    return installed(ops, key, [&](py::handle) { return std::make_unique<AskingKernel>(key); });
  });
  module.def("learn", learn);
  module.def("front_entry", front_entry);
  module.def("learn_entry", [](py::handle op, py::object session, py::object work) {
    entry_recipes.learn(operator_of(op).handle, session, work);
  });
  module.def("known", [] { return std::max(recipes.size(), entry_recipes.size()); });
  module.def("forget", [](size_t kept) { recipes.forget(kept), entry_recipes.forget(kept); });
  module.def("follow", [](bool wanted) { is_following = wanted; });
  module.def("watch_kernels", [](py::object watcher) {
    delete std::exchange(kernel_watcher, watcher.is_none() ? nullptr : new py::object(watcher));
  });
  module.def("followed", [] { return recipes_followed; });
}

}  // namespace abreast
