// torch's operators on the test device: its CPU kernels, run on the current stream's thread.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <shared_mutex>

#include "streams.h"

namespace acme {
namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::IValue;
template <class T>
using Maybe = std::optional<T>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void launch(int device, std::function<void()> kernel) {
  // No kernel may run while the process frees torch.
  static auto* running = [] {
    static auto* mutex = new std::shared_mutex;
    atexit([] { mutex->lock(); });
    return mutex;
  }();
  current_queue(device).submit([kernel = std::move(kernel)] {
    std::shared_lock lock(*running);
    c10::InferenceMode any_tensor_is_writable;
    kernel();
  });
}

void synchronize(int device) { current_queue(device).await(current_queue(device).position()); }

// Like a real kernel's argument, it does not keep the memory alive.
Tensor on_host(const Tensor& t) {
  Tensor alias = at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU));
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

c10::ScalarType held(Maybe<c10::ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK_TYPE(c10::toRealValueType(dtype) != at::kDouble, "acme devices have no ", dtype);
  return dtype;
}

Tensor empty(IntArrayRef size, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout>,
             Maybe<c10::Device> device, Maybe<bool>, Maybe<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value());
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kKeys, held(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, Maybe<c10::ScalarType> dtype,
                     Maybe<c10::Layout>, Maybe<c10::Device> device, Maybe<bool>) {
  c10::DeviceGuard guard(device.value());
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kType), kKeys, held(dtype));
}

const Tensor& resize_(const Tensor& t, IntArrayRef size, Maybe<c10::MemoryFormat>) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = at::detail::computeStorageNbytes(size, t.strides(), t.itemsize(), t.storage_offset());
  if (bytes > t.storage().nbytes()) at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(t.storage(), bytes);
  return t;
}

Tensor& set_storage(Tensor& t, c10::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return t;
}

// Only a copy to the host blocks it.
Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (to.is_cpu()) {
    synchronize(from.get_device());
    on_host(to).copy_(on_host(from));
  } else {
    Tensor source = from.is_cpu() ? on_host(from).clone() : on_host(from);
    launch(to.get_device(), [source, target = on_host(to)] { target.copy_(source); });
  }
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

void record_stream(Tensor& t, c10::Stream stream) {
  c10::impl::getDeviceGuardImpl(kType)->recordDataPtrOnStream(t.storage().data_ptr(), stream);
}

// An operator whose outputs exist is queued. Any other waits for the stream, to learn their shapes.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t count = schema.arguments().size();
  torch::jit::Stack arguments(stack->end() - count, stack->end()), results;
  int device = -1;
  bool queued = schema.is_mutable() && !op.hasTag(at::Tag::nondeterministic_seeded);
  queued &= schema.name().find("loss") == std::string::npos;  // These resize their output.
  auto convert = [&](const Tensor& t) {
    if (!t.defined()) return t;
    if (t.is_cpu()) {
      TORCH_CHECK(!t.dim(), schema.name(), " got tensors on the host and on the device");
      Tensor copy = on_host(t).clone();
      copy.unsafeGetTensorImpl()->set_wrapped_number(t.unsafeGetTensorImpl()->is_wrapped_number());
      return copy;
    }
    device = t.get_device();
    return on_host(t);
  };
  for (size_t i = 0; i < count; ++i) {
    IValue& value = arguments[i];
    if (schema.is_mutable({c10::SchemaArgType::input, i})) {
      queued = queued && value.isTensor() && value.toTensor().numel();
      results.push_back(value);
    }
    if (value.isTensor()) {
      value = convert(value.toTensor());
    } else if (value.isTensorList()) {
      auto tensors = value.toTensorVector();
      std::transform(tensors.begin(), tensors.end(), tensors.begin(), convert);
      value = tensors;
    } else if (value.isOptionalTensorList()) {
      queued = false;
    }
  }
  if (!queued || device < 0 || results.size() != schema.returns().size()) {
    return at::native::cpu_fallback(op, stack);
  }
  launch(device, [op, arguments]() mutable { op.callBoxed(&arguments); });
  stack->resize(stack->size() - count);
  stack->insert(stack->end(), results.begin(), results.end());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

}  // namespace
}  // namespace acme
