#include "cuda/products/boxes.cuh"

using map_encoder = decltype(&cuTensorMapEncodeTiled);

// Found at run time, so that programs start on hosts that have no driver.
static map_encoder find_encoder() {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<map_encoder>(function);
}

CUtensorMap map_of_shape(device *dev, int rows, size_t row_bytes, int box_rows, const void *base) {
    static const map_encoder encode = find_encoder();
    const cuuint64_t sizes[] = {row_bytes, (cuuint64_t)rows, 1 << 28, 1 << 25},
                     strides[] = {row_bytes, 16, 1ull << 32};
    const cuuint32_t box_sizes[] = {LINE_BYTES, (cuuint32_t)box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
    CUtensorMap map = {};
    CUresult result = !encode
                          ? CUDA_ERROR_NOT_FOUND
                          : encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<void *>(base),
                                   sizes, strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        device_fail(dev, SHOAL_INTERNAL,
                    "%s gave error %d for a tensor map of %d rows of %zu bytes", dev->name, result,
                    rows, row_bytes);
    return map;
}
