// Stands in for NVIDIA's driver. It runs no kernel, but refuses the launches and tensor maps that
// the driver's documentation rules out.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

int stub_major, stub_minor, stub_processors, stub_shared_memory;
long stub_launches;

static const char *reason = "no error";
static _Thread_local CUcontext current;  // a new thread has none

#define REQUIRE(test) \
  if (!(test)) return reason = "the stub driver requires " #test, CUDA_ERROR_INVALID_VALUE

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { return *version = 13000, 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = reason, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)1, 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)1, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)1, 0;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
  return *(CUdeviceptr *)value = pointer, 0;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return *status = 0, 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = stub_major, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = stub_minor, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = stub_shared_memory, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = stub_processors, 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return *value = 32, 0;
    default: return *value = 65536, 0;
  }
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments,
                          void **extra) {
  REQUIRE(current);
  REQUIRE(launch->gridDimX > 0 && launch->gridDimX <= INT32_MAX);
  REQUIRE(launch->gridDimY <= 65535 && launch->gridDimZ <= 65535);
  REQUIRE(launch->blockDimX <= 1024);
  REQUIRE(launch->sharedMemBytes <= stub_shared_memory);
  return stub_launches++, 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int is_half = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ||
                type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  unsigned row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : is_half ? 2 : 4);
  REQUIRE(current);
  REQUIRE((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0);
  REQUIRE(rank > 0 && rank <= 5);
  for (int axis = 0; axis < rank; axis++) {
    REQUIRE(sizes[axis] > 0 && sizes[axis] <= 1ull << 32);
    REQUIRE(box[axis] > 0 && box[axis] <= 256);
    REQUIRE(axis + 1 == rank || (strides[axis] % 16 == 0 && strides[axis] < 1ull << 40));
  }
  REQUIRE(row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle));
  return memset(map, 0, sizeof *map), 0;
}
