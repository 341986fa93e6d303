// Follows a `Recipe` of `_split/plans/recipes.py`, in place of the plan that it came from.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "cache.h"
#include "outlet.h"

namespace abreast {

struct Place {
  size_t index;
  int64_t within;  // -1 unless a list stands there

  explicit Place(py::handle place)
      : index(place.attr("position").cast<size_t>()),
        within(place.attr("within").cast<std::optional<int64_t>>().value_or(-1)) {}

  auto operator<=>(const Place&) const = default;

  const at::Tensor& get(const c10::IValue* row) const {
    return (within < 0 ? row[index] : row[index].toListRef()[within]).toTensor();
  }
  void put(Stack& row, at::Tensor tensor) const {
    if (within < 0) {
      row[index] = std::move(tensor);
      return;
    }
    if (row[index].use_count() > 1) row[index] = row[index].toList().copy();  // the caller's list stays as it is
    row[index].toList().set(within, std::move(tensor));
  }
  PyObject* storage(const c10::IValue* row) const {
    return classes->storage.of(split_object(get(row).unsafeGetTensorImpl()));
  }
};

inline py::object* kernel_watcher = nullptr;  // told when a kernel starts and ends
inline uint64_t recipes_followed = 0;

class Recipe {
 public:
  // `outlet` is null where there are no followers.
  Recipe(py::handle op, py::handle recipe, py::object stored, py::object stream, std::shared_ptr<Outlet> outlet)
      : stored_(stored), stream_(stream), outlet_(std::move(outlet)) {
    for (py::handle each : recipe.attr("results")) {
      Result& result = results_.emplace_back();
      if (PyCallable_Check(each.ptr())) {
        result.joiner = py::reinterpret_borrow<py::object>(each);
      } else if (!each.is_none()) {
        result.layout.emplace(each);
      }
    }
    is_view_ = !py::hasattr(recipe, "parts");
    if (is_view_) {
      gives_list_ = recipe.attr("gives_list").cast<bool>();
    } else {
      read_rows(recipe);
      if (outlet_) prepare_instruction(op, recipe);
    }
  }

  // Returns false, having changed nothing, if this call needs Python after all.
  bool follow(const c10::OperatorHandle& op, Stack& stack) const {
    size_t count = op.schema().arguments().size();
    const c10::IValue* given = stack.data() + stack.size() - count;
    const at::Tensor* leaf = stored_.is_none() ? nullptr : storing_leaf();
    if (leaf && !is_view_) call(stored_, py::cast(*leaf), Py_None);
    Stack results, changed;
    if (!fixed_.empty()) {
      changed.assign(given, given + count), given = changed.data();
      for (const auto& [place, value] : fixed_) changed[place.index] = value;
    }
    if (is_view_ ? !view(given, results) : !compute(op, given, count, results)) return false;
    if (leaf) call(stored_, py::cast(*leaf), split_object(results[0].unsafeToTensorImpl()));
    torch::jit::drop(stack, count);
    for (auto& result : results) stack.push_back(std::move(result));
    ++recipes_followed;
    return true;
  }

  // The allocator must then be told of each use of a part, which is left to Python.
  bool is_on_side_stream() const {
    if (is_view_ || !home().is_cuda()) return false;
    return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(home()).id() != 0;
  }

 private:
  struct Part {
    Place place;
    Layout layout;
  };
  struct Along {
    Place place;
    int64_t axis;
  };
  struct Result {
    std::optional<Layout> layout;
    py::object joiner;  // if it is neither rows nor a sum
    Encoder form;
  };
  // What the followers get for an argument that they do not get as it is.
  struct Role {
    Place place;
    Tag tag;
    Encoder form;  // follows the remote's number
    int64_t axis = 0;
    py::object deal;
  };
  using Rows = c10::SmallVector<Stack, 1>;
  using Remotes = c10::SmallVector<py::object, 4>;

  c10::Device home() const { return parts_[0].layout.device; }

  void read_rows(py::handle recipe) {
    auto along = [](py::handle each) { return Along{Place(each.attr("place")), each.attr("axis").cast<int64_t>()}; };
    for (py::handle each : recipe.attr("parts")) parts_.push_back({Place(each.attr("place")), Layout(each.attr("layout"))});
    for (py::handle each : recipe.attr("cuts")) cuts_.push_back(along(each));
    for (py::handle each : recipe.attr("sizes")) sizes_.push_back(along(each));
    for (py::handle each : recipe.attr("written")) written_.emplace_back(each);
    for (py::handle each : recipe.attr("kept")) kept_.emplace_back(each);
    for (py::handle each : recipe.attr("fixed")) fixed_.emplace_back(Place(each[py::int_(0)]), each[py::int_(1)].cast<at::ScalarType>());
    if (py::object cut = recipe.attr("cut"); !cut.is_none()) {
      bounds_ = cut.attr("bounds").cast<std::vector<int64_t>>(), repeats_ = cut.attr("repeats").cast<int64_t>();
    }
    session_ = parts_[0].layout.session, names_line_ = recipe.attr("names_line").cast<bool>();
    slots_ = py::len(session_.attr("devices").attr("held"));
  }

  static void put_form(Encoder& form, const Layout& layout) {
    form.put_window(layout.window.size, layout.window.stride, layout.window.offset);
    if (!layout.is_sum()) form.put(layout.object.attr("axis").cast<int64_t>());
  }

  void prepare_instruction(py::handle op, py::handle recipe) {
    op_number_ = outlet_->constant(op);
    cut_.put(repeats_), cut_.put_all(bounds_);
    remote_storages_ = session_.attr("remote_storages"), forget_storage_ = remote_storages_.attr("discard");
    for (Result& result : results_) {
      result.form.put(!result.layout ? kAsHeld : result.layout->is_sum() ? kWindow : kRows);
      if (result.layout) put_form(result.form, *result.layout);
    }
    for (const auto& [place, layout] : parts_) {
      Encoder& form = roles_.emplace_back(Role{place, layout.is_sum() ? kTerm : kRows}).form;
      if (!layout.is_sum()) form.put(layout.dtype.toScalarType());
      put_form(form, layout);
    }
    for (const Place& place : kept_) roles_.push_back({place, kAsHeld});
    for (const auto& [place, axis] : sizes_) roles_.push_back({place, kOwnLength, {}, axis});
    for (const auto& [place, axis] : cuts_) {
      Role& role = roles_.emplace_back(Role{place, kNarrowed, {}, axis});
      for (py::handle each : recipe.attr("dealt")) {
        if (Place(each[py::int_(0)]) == place) role.deal = each[py::int_(1)];
      }
    }
    std::ranges::sort(roles_, {}, &Role::place);
  }

  bool view(const c10::IValue* given, Stack& results) const {
    const at::Tensor& base = given[0].toTensor();
    if (base.is_inference() != c10::InferenceMode::is_enabled()) return false;
    PyObject* object = split_object(base.unsafeGetTensorImpl());
    if (gives_list_) {
      c10::List<at::Tensor> views;
      for (const auto& result : results_) views.push_back(result.layout->view_of(base, object));
      results.emplace_back(std::move(views));
    } else {
      results.emplace_back(results_[0].layout->view_of(base, object));
    }
    return true;
  }

  bool compute(const c10::OperatorHandle& op, const c10::IValue* given, size_t count, Stack& results) const {
    if (outlet_ && !outlet_->is_ready()) return false;
    std::optional<Outlet::Turn> turn;
    if (outlet_) turn.emplace(*outlet_);
    // Take everything before any device writes: two arguments may share a storage.
    Rows rows;
    for (size_t slot = 0; slot < slots_; ++slot) {
      if (!localise(given, slot, rows.emplace_back(given, given + count))) return false;
    }
    // Python's kernels run beneath every key above its own, too.
    c10::impl::ExcludeDispatchKeyGuard beneath(
        c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
        (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) |
         c10::DispatchKeySet(c10::DispatchKey::Python)));
    Remotes remotes(results_.size(), py::none());
    Message message;
    if (outlet_ && !instruct(message, given, count, remotes)) return false;
    for (const Place& place : written_) {
      if (!parts_[0].layout.is_sum()) classes->copy.set(place.storage(given), Py_None);
    }
    run(op, rows);
    std::ranges::for_each(message.mirrored, watch);  // as `only_reading` in `_comm/copies.py` does
    if (!written_.empty()) {
      results.emplace_back(written_[0].get(given));
      return true;
    }
    py::handle origin = parts_[0].layout.is_sum() ? Py_None : classes->origin.of(parts_[0].place.storage(given));
    for (size_t at = 0; at < results_.size(); ++at) results.push_back(join(at, rows, origin, remotes[at]));
    return true;
  }

  // Null unless it is a tensor with memory.
  const at::Tensor* part_of(PyObject* storage, size_t slot) const {
    PyObject* parts = classes->parts.of(storage);
    if (!PyList_CheckExact(parts) || std::cmp_not_equal(PyList_GET_SIZE(parts), slots_)) return nullptr;
    const at::Tensor& part = THPVariable_Unpack(PyList_GET_ITEM(parts, slot));
    return part.unsafeGetTensorImpl()->is_python_dispatch() ? nullptr : &part;
  }

  bool localise(const c10::IValue* given, size_t slot, Stack& row) const {
    for (const auto& [place, layout] : parts_) {
      PyObject* storage = place.storage(given);
      // A sum that is being added up has no parts.
      bool is_current = layout.is_sum() ? Py_IS_TYPE(storage, classes->sum) && classes->dtype.of(storage) == layout.dtype_object.ptr()
                                        : Py_IS_TYPE(storage, classes->rows) && classes->exposed.of(storage) == Py_False;
      const at::Tensor* part = is_current ? part_of(storage, slot) : nullptr;
      if (part == nullptr || (part->dtype() != layout.dtype && !layout.is_sum()) || part->is_conj() || part->is_neg()) return false;
      const Window& window = layout.window_in(slot);
      bool is_all = !window.offset && part->sizes().equals(window.size) && part->strides().equals(window.stride);
      place.put(row, is_all ? *part : view_of(*part, window, part->dtype()));
    }
    for (const Place& place : kept_) {
      const at::Tensor* part = part_of(place.storage(given), slot);
      if (part == nullptr) return false;
      place.put(row, *part);
    }
    int64_t length = bounds_.empty() ? 0 : repeats_ * (bounds_[slot + 1] - bounds_[slot]);
    for (const auto& [place, axis] : cuts_) {
      const at::Tensor& whole = place.get(given);
      if (!whole.has_storage() || whole._is_zerotensor()) return false;
      place.put(row, narrowed(whole, axis, bounds_[slot], length));
    }
    for (const auto& [place, axis] : sizes_) {
      c10::IValue& size = row[place.index];
      if (size.isList()) {
        size = size.toList().copy();
        size.toList().set(axis, length);
      } else {
        size = length;
      }
    }
    return true;
  }

  bool instruct(Message& message, const c10::IValue* given, size_t count, Remotes& remotes) const {
    auto role = roles_.begin();
    for (size_t index = 0; index < count; ++index) {
      if (role == roles_.end() || role->place.index != index) {
        if (!outlet_->put_value(message, given[index])) return false;
      } else if (!given[index].isList()) {
        if (!put_role(message, *role++, given)) return false;
      } else {
        auto items = given[index].toListRef();
        message.arguments.put(kList, items.size());
        for (int64_t at = 0; at < std::ssize(items); ++at) {
          bool has_role = role != roles_.end() && role->place.index == index &&
                          at == (role->tag == kOwnLength ? role->axis : role->place.within);
          if (!(has_role ? put_role(message, *role++, given) : outlet_->put_value(message, items[at]))) return false;
        }
      }
    }
    if (!Outlet::fits(message)) return false;
    for (const Place& place : written_) message.changed.push_back(number_of(classes->remote.of(place.storage(given))));
    for (size_t at = 0; written_.empty() && at < results_.size(); ++at, ++message.result_count) {
      if (results_[at].layout || results_[at].joiner) remotes[at] = outlet_->new_remote();
      message.results.put(remotes[at].is_none() ? 0 : number_of(remotes[at])), message.results.append(results_[at].form);
    }
    outlet_->send(message, op_number_, cut_, names_line_);
    return true;
  }

  bool put_role(Message& message, const Role& role, const c10::IValue* given) const {
    Encoder& out = message.arguments;
    if (role.deal) {
      message.held.push_back(call(role.deal, py::cast(role.place.get(given))));
      if (is_watched(role.place.get(given))) message.mirrored.push_back(role.place.get(given));
      return out.put(kAsHeld, number_of(message.held.back())), true;
    }
    out.put(role.tag);
    if (role.tag == kOwnLength) return true;
    if (role.tag == kNarrowed) return out.put(role.axis), outlet_->put_whole(message, role.place.get(given));
    return out.put(number_of(classes->remote.of(role.place.storage(given)))), out.append(role.form), true;
  }

  void run(const c10::OperatorHandle& op, Rows& rows) const {
    py::object watcher = kernel_watcher ? *kernel_watcher : py::object();
    if (watcher) call(watcher, Py_True);
    try {
      py::gil_scoped_release others_may_run;
      for (Stack& row : rows) op.callBoxed(row);
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      py::error_already_set error;
      if (watcher) call(watcher, Py_False);
      if (outlet_) outlet_->forgive_failure();
      error.restore();
      owned(nullptr);
    }
    if (watcher) call(watcher, Py_False);
  }

  c10::IValue join(size_t at, Rows& rows, py::handle origin, py::handle remote) const {
    const auto& [layout, joiner, _] = results_[at];
    if (!layout && !joiner) return std::move(rows[0].at(at));
    py::object parts = owned(PyList_New(std::ssize(rows)));
    for (size_t slot = 0; slot < rows.size(); ++slot) {
      at::Tensor result = std::move(rows[slot].at(at)).toTensor();
      TORCH_CHECK(result.defined(), "abreast: a kernel left out a result that it gave before");
      if (layout) result = conformed(std::move(result), layout->window_in(slot));
      PyList_SET_ITEM(parts.ptr(), slot, owned(THPVariable_Wrap(std::move(result))).release().ptr());
    }
    if (joiner) return THPVariable_Unpack(call(joiner, parts, remote).ptr());
    PyTypeObject* kind = layout->is_sum() ? classes->sum : classes->rows;
    py::object storage = owned(kind->tp_alloc(kind, 0));
    PyObject_GC_UnTrack(storage.ptr());  // as `outlive_finalizers` in `_base/finalizers.py`
    classes->session.set(storage, session_);
    classes->parts.set(storage, parts);
    classes->remote.set(storage, remote);
    if (outlet_ && layout->device.is_cpu()) {  // a forked child could not read a card's anyway
      if (PySet_Add(remote_storages_.ptr(), owned(PyWeakref_NewRef(storage.ptr(), forget_storage_.ptr())).ptr())) owned(nullptr);
    }
    if (layout->is_sum()) {
      classes->stream.set(storage, stream_);
      classes->dtype.set(storage, layout->dtype_object);
      classes->reduction.set(storage, Py_None);
      classes->total.set(storage, Py_None);
      return layout->holding(storage, Py_None);
    }
    classes->bands.set(storage, layout->held_as);
    classes->origin.set(storage, origin);
    classes->copy.set(storage, Py_None);
    classes->exposed.set(storage, Py_False);
    return layout->holding(storage, parts);
  }

  bool is_view_, gives_list_ = false, names_line_ = false;
  std::vector<Result> results_;
  std::vector<Part> parts_;
  std::vector<Along> cuts_, sizes_;
  std::vector<Place> written_, kept_;
  std::vector<std::pair<Place, c10::IValue>> fixed_;
  std::vector<int64_t> bounds_;  // of the cut, if the parts are rows
  int64_t repeats_ = 1;
  size_t slots_ = 1;
  py::object session_, stored_, stream_;
  std::shared_ptr<Outlet> outlet_;
  int64_t op_number_ = 0;
  Encoder cut_;
  std::vector<Role> roles_;  // in the order of their places
  py::object remote_storages_, forget_storage_;
};

inline Cache<Recipe>& recipes = *new Cache<Recipe>;
inline bool is_following = true;

// Stands at the Python key, in front of torch's trip to `__torch_dispatch__`.
struct RecipeKernel final : c10::OperatorKernel {
  c10::SafeKernelFunction to_python;

  explicit RecipeKernel(c10::SafeKernelFunction to_python) : to_python(std::move(to_python)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!is_following || has_dispatch_mode()) {
      Cache<Recipe>::Asking nothing(op, nullptr);
      return to_python.callBoxed(op, keys, stack);
    }
    py::gil_scoped_acquire gil;
    Description call(op, *stack, false);
    auto recipe = recipes.find(call);
    if (recipe && recipe->is_on_side_stream()) {
      recipes.forget();
    } else if (recipe && recipe->follow(op, *stack)) {
      return;
    }
    Cache<Recipe>::Asking asking(op, recipe ? nullptr : &call);
    to_python.callBoxed(op, keys, stack);
  }
};

}  // namespace abreast
