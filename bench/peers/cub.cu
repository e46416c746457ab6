// CUB's DeviceMemcpy::Batched behind a C symbol, for `bench peers --cub`.
//
//   nvcc -O3 -std=c++17 -arch=sm_90 -shared -Xcompiler -fPIC cub.cu -o cub.so

#include <cub/device/device_memcpy.cuh>
#include <thrust/iterator/constant_iterator.h>

// CUB's two-step convention: with `scratch` null, only `*scratch_bytes` is set.
// Sizes are 32-bit and constant, which is the cheapest form CUB accepts.
extern "C" cudaError_t peer_cub_batched(void* scratch, size_t* scratch_bytes, void** sources,
                                        void** destinations, uint32_t piece_bytes, uint32_t pieces,
                                        cudaStream_t stream) {
  return cub::DeviceMemcpy::Batched(scratch, *scratch_bytes, sources, destinations,
                                    thrust::make_constant_iterator(piece_bytes), pieces, stream);
}
