// Greedy decoding from a torchchat .so, with no Python. See artifact.md for how to build it.
//   greedy MODEL.so cpu|cuda TOKENS_A_CALL NEW_TOKENS ID...
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_runtime/interface.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <numeric>
#include <string>
#include <vector>

using Tensor = torch::aot_inductor::RAIIAtenTensorHandle;

void require(bool holds, const char* otherwise) {
  if (!holds) fprintf(stderr, "%s\n", otherwise), exit(1);
}
#define TORCH(name, ...) require(aoti_torch_##name(__VA_ARGS__) == 0, #name " failed")
#define MODEL(name, ...)                                                                     \
  require(reinterpret_cast<decltype(&AOTInductorModelContainer##name)>(                      \
              dlsym(library, "AOTInductorModelContainer" #name))(__VA_ARGS__) == 0, #name " failed")

Tensor empty(std::vector<int64_t> sizes, int32_t dtype, int32_t device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size() - 1; axis > 0; axis--) strides[axis - 1] = strides[axis] * sizes[axis];
  AtenTensorHandle tensor;
  TORCH(empty_strided, sizes.size(), sizes.data(), strides.data(), dtype, device, 0, &tensor);
  return tensor;
}

Tensor integers(const int32_t* values, std::vector<int64_t> sizes, int32_t device) {
  Tensor host = empty(sizes, aoti_torch_dtype_int32(), aoti_torch_device_type_cpu());
  std::copy_n(values, sizes.back(), static_cast<int32_t*>(host.data_ptr()));
  Tensor tensor = empty(sizes, aoti_torch_dtype_int32(), device);
  TORCH(copy_, tensor, host, false);
  return tensor;
}

int main(int argc, char** argv) {
  require(argc > 5 && atoi(argv[3]) > 0, "usage: greedy MODEL.so cpu|cuda TOKENS_A_CALL NEW_TOKENS ID...");
  void* library = dlopen(argv[1], RTLD_NOW);
  require(library, dlerror());
  int32_t cpu = aoti_torch_device_type_cpu();
  int32_t device = argv[2] == std::string("cuda") ? aoti_torch_device_type_cuda() : cpu;
  std::vector<int32_t> ids(argc - 5);
  std::transform(argv + 5, argv + argc, ids.begin(), atoi);
  std::vector<int32_t> positions(ids.size() + atoi(argv[4]));
  std::iota(positions.begin(), positions.end(), 0);

  AOTInductorModelContainerHandle model;
  MODEL(CreateWithDevice, &model, 1, argv[2], nullptr);
  size_t input_count, output_count;
  MODEL(GetNumInputs, model, &input_count);
  MODEL(GetNumOutputs, model, &output_count);
  std::map<std::string, size_t> index;
  const char* name;
  for (size_t i = 0; i < input_count; i++) MODEL(GetInputName, model, i, &name), index[name] = i;
  for (size_t i = 0; i < output_count; i++) MODEL(GetOutputName, model, i, &name), index[name] = i;

  for (size_t done = 0; ids.size() < positions.size();) {
    int64_t count = std::min<int64_t>(atoi(argv[3]), ids.size() - done);
    std::vector<AtenTensorHandle> inputs(input_count), outputs(output_count);
    inputs[index.at("tokens")] = integers(&ids[done], {1, count}, device).release();
    inputs[index.at("input_pos")] = integers(&positions[done], {count}, device).release();
    // The library frees the inputs, and allocates the outputs for us to free.
    MODEL(Run, model, inputs.data(), input_count, outputs.data(), output_count, nullptr, nullptr);
    Tensor logits = outputs[index.at("logits")];
    require(logits.size(1) == count, "A static export takes 1 token a call.");
    if ((done += count) < ids.size()) continue;

    int64_t vocabulary = logits.size(2);
    Tensor host = empty({1, count, vocabulary}, aoti_torch_dtype_float32(), cpu);
    TORCH(copy_, host, logits, false);
    const float* last = static_cast<float*>(host.data_ptr()) + (count - 1) * vocabulary;
    ids.push_back(std::max_element(last, last + vocabulary) - last);
    printf("%d\n", ids.back());
  }
  MODEL(Delete, model);
}
