// One boxed kernel, registered over PyTorch's CUDA kernels: it runs the CPU's on device memory.
// A backend fallback would not do, since these operators have kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <span>

#include "launch.h"
#include "products.h"

namespace at::native {
Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking);
}

// What sets an operator apart. `simulated_card/_operators.py` has the same fields.
struct Traits {
  Product product;
  bool is_sparse;
  bool takes_cpu_tensors;
  bool waits_for_result;
  bool is_random;
  bool is_copy;
  bool is_softmax;
  bool is_softmax_backward;
  bool has_out_dtype;
};

namespace {

using Arguments = std::span<c10::IValue>;

// `value`, with `change` applied to every tensor in it.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (value.isTensorList()) {
    c10::List<at::Tensor> changed;
    for (at::Tensor tensor : value.toTensorList()) changed.push_back(change(tensor));
    return changed;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<at::Tensor>> changed;
    for (const std::optional<at::Tensor> tensor : value.toOptionalTensorList()) {
      changed.push_back(tensor ? std::optional(change(*tensor)) : tensor);
    }
    return changed;
  }
  return value;
}

void move_to_cpu(const c10::FunctionSchema& schema, Arguments arguments, Launch& launch) {
  for (size_t at = 0; at < arguments.size(); at++) {
    if (arguments[at].isDevice()) {
      launch.place_on(arguments[at].toDevice());
      arguments[at] = c10::Device(at::kCPU);
      continue;
    }
    const c10::AliasInfo* alias = schema.arguments()[at].alias_info();
    const bool writes = alias && alias->isWrite();
    arguments[at] = map_tensors(
        arguments[at], [&](const at::Tensor& tensor) { return launch.alias(tensor, writes); });
  }
}

// A seed from the CUDA generator's seed and offset, so that its state can be saved and restored.
uint64_t next_seed(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);  // Offsets are multiples of four.
  // The CPU's generator keeps 32 bits of a seed, and the high ones of a product are well mixed.
  return (generator.current_seed() * 0x9e3779b97f4a7c15 + offset * 0xd1b54a32d192ed03) >> 32;
}

// Makes the CPU kernel draw from the CUDA generator. If it takes no generator, the CPU's default
// one is borrowed, and the result is the state to give back to it.
at::Tensor seed_cpu_kernel(const c10::FunctionSchema& schema, Arguments arguments,
                           c10::Device device) {
  const at::Generator& of_device = at::globalContext().defaultGenerator(device);
  if (const std::optional<int> at = schema.argumentIndexWithName("generator")) {
    c10::IValue& given = arguments[*at];
    const uint64_t seed = next_seed(given.isGenerator() ? given.toGenerator() : of_device);
    given = at::detail::createCPUGenerator(seed);
    return {};
  }
  at::Generator borrowed = at::detail::getDefaultCPUGenerator();
  at::Tensor state = borrowed.get_state();
  borrowed.set_current_seed(next_seed(of_device));
  return state;
}

// Only CUDA's products take an `out_dtype`. This casts their factors to it instead, and returns
// the overload that takes the arguments that are left.
c10::OperatorHandle without_out_dtype(const c10::OperatorHandle& op, Arguments arguments,
                                      torch::jit::Stack& stack) {
  const size_t place = *op.schema().argumentIndexWithName("out_dtype");
  for (c10::IValue& factor : arguments.first(place)) {
    factor = factor.toTensor().to(arguments[place].toScalarType());
  }
  stack.erase(stack.end() - arguments.size() + place);
  const char* overload = op.schema().overload_name() == "dtype" ? "" : "out";
  return c10::Dispatcher::singleton().findSchemaOrThrow(op.schema().name().c_str(), overload);
}

class Reroute : public c10::OperatorKernel {
 public:
  Reroute(std::string name, Traits traits) : name_(std::move(name)), traits_(traits) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    size_t count = op.schema().arguments().size();
    const size_t base = stack->size() - count;
    const Arguments arguments(stack->data() + base, count);
    if (traits_.is_copy && device_of(arguments[0]) != device_of(arguments[1])) {
      // Between devices PyTorch's own code runs, and calls cudaMemcpyAsync.
      at::Tensor target = arguments[0].toTensor();
      at::native::copy_(target, arguments[1].toTensor(), arguments[2].toBool());
      stack->resize(base + 1);
      return;
    }

    const c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
        c10::python_ks);
    Launch launch(name_.c_str(), traits_.takes_cpu_tensors);
    move_to_cpu(op.schema(), arguments, launch);
    launch.begin();
    const c10::OperatorHandle cpu_op =
        traits_.has_out_dtype ? without_out_dtype(op, arguments, *stack) : op;
    count = stack->size() - base;
    const double operations = products::operations(traits_.product, torch::jit::last(*stack, count));
    if (traits_.product != Product::kNone && card_skips_matmuls()) {
      const auto results = products::skip(traits_.product, torch::jit::last(*stack, count), launch);
      stack->resize(base);
      stack->insert(stack->end(), results.begin(), results.end());
    } else {
      run_cpu_kernel(cpu_op, arguments.first(count), stack, launch);
    }
    for (c10::IValue& value : std::span(*stack).subspan(base)) {
      value = map_tensors(value, [&](const at::Tensor& tensor) { return launch.result(tensor); });
    }
    launch.end(operations);
    if (traits_.waits_for_result) launch.stream().synchronize();
  }

 private:
  static c10::Device device_of(const c10::IValue& value) { return value.toTensor().device(); }

  void run_cpu_kernel(const c10::OperatorHandle& op, Arguments arguments, torch::jit::Stack* stack,
                      const Launch& launch) const {
    at::Tensor borrowed_state;
    if (traits_.is_random) borrowed_state = seed_cpu_kernel(op.schema(), arguments, launch.device());
    const auto give_back = c10::make_scope_exit([&] {
      at::Generator borrowed = at::detail::getDefaultCPUGenerator();
      if (borrowed_state.defined()) borrowed.set_state(borrowed_state);
    });

    // Only CUDA's softmax widens halves itself (`half_to_float`), and narrows their gradient.
    if (traits_.is_softmax && arguments[2].toBool()) {
      arguments[0] = arguments[0].toTensor().to(at::kFloat);
      arguments[2] = false;
    }
    std::optional<at::ScalarType> input_dtype;
    if (traits_.is_softmax_backward) {
      input_dtype = arguments[3].toScalarType();
      arguments[3] = arguments[0].toTensor().scalar_type();
    }
    const auto key = launch.is_sparse() ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
    op.redispatchBoxed(c10::DispatchKeySet(key), stack);
    if (input_dtype) stack->back() = stack->back().toTensor().to(*input_dtype);
  }

  std::string name_;
  Traits traits_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void card_reroute(const char* name, const char* overload, const Traits* traits) {
  IgnoreWarnings about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  const auto key = traits->is_sparse ? c10::DispatchKey::SparseCUDA : c10::DispatchKey::CUDA;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Reroute>(name, *traits));
  // Never deleted: the registration lasts as long as its handle.
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {name, overload}, key, std::move(kernel), std::nullopt, nullptr, "simulated card"));
}
