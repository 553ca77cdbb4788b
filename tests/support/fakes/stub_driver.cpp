// A stand-in for NVIDIA's libcuda.so.1, built against the real header. It lists cards and can run nothing.
//
// CUDA is the version that it reports. CARDS lists each as {name, compute capability times 10}. With no CARDS it has
// only its first two functions, as a driver that is much older might.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

CUresult cuDriverGetVersion(int* version) { return *version = CUDA, CUDA_SUCCESS; }

#ifndef CARDS
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
#else
struct Card { const char* name; int capability; };
static const std::vector<Card> cards = CARDS;

// The runtime shows a worker one card, by its number.
static std::vector<CUdevice> visible() {
  const char* only = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<CUdevice> devices;
  for (int at = 0; at < (int)cards.size(); at++)
    if (!only || (*only && atoi(only) == at)) devices.push_back(at);
  return devices;
}

CUresult cuInit(unsigned) { return visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = visible().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = visible().at(ordinal), CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice at) { return snprintf(name, size, "%s", cards[at].name), CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = "no CUDA-capable device is detected";
  return status == CUDA_ERROR_NO_DEVICE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  for (int at = 0; at < 16; at++) uuid->bytes[at] = 17 * at + device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = cards[device].capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = cards[device].capability % 10, CUDA_SUCCESS;
    // Few, so that the emulator is quick.
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 4, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
#endif
