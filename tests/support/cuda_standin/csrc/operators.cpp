// Replaces ATen's CUDA kernels by its CPU kernels, which run on the same memory, in stream order.
//
// On an idle stream a kernel runs at once. On a busy or capturing one it runs twice: now, on stale
// values and scratch outputs, to learn the shapes, and later on the stream. So the host runs ahead
// of the device, as it does on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/hash.h>

#include <set>

#include "standin.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// These have a CUDA implementation that launches no kernel.
const std::set<std::string> kKeptOperators = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense",
    "aten::_pin_memory", "aten::_resize_output_", "aten::empty", "aten::empty_strided",
    "aten::is_pinned", "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_"};

// The alias does not own the memory, so the caching allocator reuses that as early as on a GPU.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const auto options = tensor.options().device(at::kCPU);
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);  // An out= may have to grow.
  void* data = const_cast<void*>(tensor.const_data_ptr());
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty_like_on(c10::Device device, const Tensor& tensor) {
  const auto options = tensor.options().device(device);
  if (!tensor.is_non_overlapping_and_dense()) return at::empty(tensor.sizes(), options);
  return at::empty_strided(tensor.sizes(), tensor.strides(), options);
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

void collect_tensors(const IValue& value, std::vector<Tensor>& tensors) {
  map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

std::vector<Tensor> written_tensors(const OperatorHandle& op, const Stack& arguments) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(op.schema().arguments()[i])) collect_tensors(arguments[i], tensors);
  }
  return tensors;
}

struct Results {
  Stack returned;
  // Those that were written to, and then those that were made.
  std::vector<Tensor> tensors;
};

Results run_on_cpu(const OperatorHandle& op, Stack stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<Tensor> tensors = written_tensors(op, stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!is_written(op.schema().returns()[i])) collect_tensors(stack[i], tensors);
  }
  return {std::move(stack), std::move(tensors)};
}

void store(const std::vector<Tensor>& targets, const Results& results) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (size_t i = 0; i < targets.size(); ++i) {
    const Tensor& result = results.tensors[i];
    if (targets[i].const_data_ptr() != result.const_data_ptr()) targets[i].copy_(result);
  }
}

bool takes_indices(const OperatorHandle& op) {
  return op.schema().name().find("index") != std::string::npos;
}

c10::Device common_device(const OperatorHandle& op, const std::vector<Tensor>& tensors) {
  const std::string& name = op.schema().name();
  const bool takes_cpu_tensors = takes_indices(op) || name.starts_with("aten::_f");  // Foreach.
  std::optional<c10::Device> device;
  for (const Tensor& tensor : tensors) {
    if (!tensor.is_cuda() && (!tensor.dim() || takes_cpu_tensors)) continue;
    TORCH_CHECK(tensor.is_cuda() && device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device, in ", name);
    device = tensor.device();
  }
  return device.value_or(c10::Device(at::kCUDA, c10::cuda::current_device()));
}

// Such an operator makes the host wait on a GPU too.
bool result_depends_on_values(const OperatorHandle& op, const std::vector<Tensor>& tensors) {
  if (op.hasTag(at::Tag::data_dependent_output)) return true;
  if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
  auto is_mask = [](const Tensor& tensor) { return tensor.scalar_type() == at::kBool; };
  return !takes_indices(op) || std::ranges::any_of(tensors, is_mask);
}

enum class Use { kNow, kTrial, kLater };

Stack host_arguments(const OperatorHandle& op, const Stack& given, Use use) {
  Stack arguments;
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_scratch = use == Use::kTrial && is_written(op.schema().arguments()[i]);
    auto convert = [&](const Tensor& tensor) {
      const bool may_change = use == Use::kLater && !tensor.is_cuda() &&
                              !tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return is_scratch || may_change ? on_host(tensor).clone() : on_host(tensor);
    };
    if (given[i].isGenerator()) {
      arguments.emplace_back();  // See DeviceRandomness.
    } else if (given[i].isDevice()) {
      arguments.emplace_back(c10::Device(at::kCPU));
    } else {
      arguments.push_back(map_tensors(given[i], convert));
    }
  }
  return arguments;
}

// Empty if the stale values made it fail, as indices that are out of range do.
std::optional<Results> try_for_shapes(const OperatorHandle& op, const Stack& given) {
  try {
    return run_on_cpu(op, host_arguments(op, given, Use::kTrial));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

const IValue& argument_returned_as(const c10::Argument& result, const OperatorHandle& op,
                                   const Stack& given) {
  const auto& arguments = op.schema().arguments();
  const auto found = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
    return argument.alias_info() && *argument.alias_info() == *result.alias_info();
  });
  return given.at(found - arguments.begin());
}

// Pushes what the operator returns. Gives host aliases of all that it must fill, as in `results`.
std::vector<Tensor> make_outputs(const OperatorHandle& op, const Stack& given,
                                 const Results& results, c10::Device device, Stack* stack) {
  std::vector<Tensor> targets = written_tensors(op, given);
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto sizes = results.tensors[i].sizes();
    if (targets[i].sizes() != sizes) targets[i].resize_(sizes);
  }
  auto allocate = [&](const Tensor& result) {
    return targets.emplace_back(empty_like_on(device, result));
  };
  for (size_t i = 0; i < results.returned.size(); ++i) {
    const c10::Argument& result = op.schema().returns()[i];
    stack->push_back(is_written(result) ? argument_returned_as(result, op, given)
                                        : map_tensors(results.returned[i], allocate));
  }
  for (Tensor& target : targets) target = on_host(target);
  return targets;
}

// While it lives, the CPU's generator draws numbers that the device's seed and offset determine.
// DTensor sets those around each draw, and restores the CPU's state afterwards.
class DeviceRandomness {
 public:
  DeviceRandomness(const Stack& given, c10::Device device) {
    const auto own = std::ranges::find_if(given, &IValue::isGenerator);
    at::Generator source =
        own == given.end() ? at::globalContext().defaultGenerator(device) : own->toGenerator();
    const size_t place = c10::get_hash(source.current_seed(), source.get_offset());
    cpu_.set_current_seed(c10::twang_mix64(place));
    source.set_offset(source.get_offset() + 4);
  }
  ~DeviceRandomness() { cpu_.set_state(saved_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  const Tensor saved_ = cpu_.get_state();
};

void run_kernel(const OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  std::vector<Tensor> tensors;
  for (const IValue& argument : given) collect_tensors(argument, tensors);
  const c10::Device device = common_device(op, tensors);
  c10::cuda::CUDAGuard on_device(device);
  const auto stream = c10::cuda::getCurrentCUDAStream();

  // A trial run would draw random numbers too, and so change a seeded job's results.
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded) && !standin::is_capturing(stream);
  const bool idle = standin::is_idle(stream);
  std::optional<Results> trial;
  if (!idle && !draws && !result_depends_on_values(op, tensors)) trial = try_for_shapes(op, given);
  if (!trial) {
    if (!idle) stream.synchronize();
    std::optional<DeviceRandomness> randomness;
    if (draws) randomness.emplace(given, device);
    const Results results = run_on_cpu(op, host_arguments(op, given, Use::kNow));
    return store(make_outputs(op, given, results, device, stack), results);
  }
  const auto targets = make_outputs(op, given, *trial, device, stack);
  standin::enqueue(stream, [op, targets, arguments = host_arguments(op, given, Use::kLater)] {
    try {
      store(targets, run_on_cpu(op, arguments));
    } catch (const std::exception& error) {
      fprintf(stderr, "On the CUDA stand-in, %s failed on its stream: %.200s\n",
              op.schema().name().c_str(), error.what());
    }
  });
}

// A copy to or from the host blocks, unless it is asked not to and can do without.
void run_copy(const OperatorHandle&, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Stack given = torch::jit::pop(*stack, 3);
  const Tensor& to = given[0].toTensor();
  const Tensor& from = given[1].toTensor();
  const bool non_blocking = given[2].toBool() && (to.is_cuda() || to.is_pinned());
  stack->push_back(to);
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  c10::cuda::CUDAGuard on_device(from.is_cuda() ? from.device() : to.device());
  const auto stream = c10::cuda::getCurrentCUDAStream();

  const bool blocks_host = to.device() != from.device() && !non_blocking;
  if (blocks_host) stream.synchronize();
  if (blocks_host || standin::is_idle(stream)) {
    on_host(to).copy_(on_host(from));
    return;
  }
  // The stream's thread must not hold the last reference to a tensor that Python knows.
  const Tensor target = to.is_cuda() ? on_host(to) : at::empty({0}, to.options()).set_(to);
  const Tensor source = (from.is_cuda() ? on_host(from) : from.clone()).expand(to.sizes());
  standin::enqueue(stream, [target, source] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    target.copy_(source);
  });
}

// torch's kernel asserts on the device that no element is NaN.
void run_nan_check(const OperatorHandle&, Stack* stack) {
  const Tensor tensor = torch::jit::pop(*stack).toTensor();
  standin::enqueue(c10::cuda::getCurrentCUDAStream(), [values = on_host(tensor)] {
    if (values.isnan().any().item<bool>()) standin::fail_assertion();
  });
}

// torch's kernel asserts on the device that the one element is not zero.
void run_assertion(const OperatorHandle&, Stack* stack) {
  const Tensor tensor = torch::jit::pop(*stack).toTensor();
  standin::enqueue(c10::cuda::getCurrentCUDAStream(), [value = on_host(tensor)] {
    if (!value.is_nonzero()) standin::fail_assertion();
  });
}

bool launches_kernel(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const auto& results = op.schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() && !is_written(results[0]);
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         !kKeptOperators.contains(name) && !is_view && !op.hasTag(at::Tag::inplace_view);
}

template <c10::KernelFunction::BoxedKernelFunction* kFunction>
void replace_kernel(const c10::OperatorName& name) {
  // The registration lasts as long as its handle, which is therefore never freed.
  new auto(c10::Dispatcher::singleton().registerImpl(
      name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<kFunction>(),
      std::nullopt, nullptr, "the CUDA stand-in"));
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void standin_replace_kernels() {
  IgnoreWarnings handler;  // torch warns that kernels are overridden.
  c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && launches_kernel(*op)) replace_kernel<run_kernel>(name);
  }
  replace_kernel<run_copy>({"aten::copy_", ""});
  replace_kernel<run_assertion>({"aten::_assert_async", ""});
  replace_kernel<run_nan_check>({"c10d::check_for_nan", ""});

  auto& context = at::globalContext();  // These paths have no CPU kernels.
  context.setUserEnabledCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  context.setSDPUseCuDNN(false);
}
