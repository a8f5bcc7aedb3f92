// The input of a narrow product of several rows. Bulk copies bring the rows to their places in
// shared memory, all at once, and each is converted there as it arrives.
#pragma once

#include "cuda/attention/instructions.cuh"
#include "cuda/products/narrow_input.cuh"

namespace narrow {

template <bool MayNorm>
class row_stager {
  public:
    __device__ __forceinline__ row_stager(pipeline &line, const job &work, const settings &common,
                                          uint8_t *memory)
        : line(line), work(work), common(common), memory(memory), units(work.cols / 8),
          rows(work.input_by_slot ? work.count : common.count) {}

    // Every barrier passes one phase for each call, whose number gives the `parity`.
    __device__ __forceinline__ void run(unsigned parity) {
        if (int n = own_thread(); n < NARROW_ROWS) {
            int bytes = n < rows ? units * sizeof(uint4) : 0;
            line.row_landed[n].arrive_expecting(bytes);
            if (bytes)
                copy_bulk_kept(row(n),
                               work.input +
                                   (work.input_by_slot ? work.slots[n] : n) * work.input_width,
                               bytes, line.row_landed[n]);
        }
        __syncwarp();
        bool norms = MayNorm && common.norm_gain;
        if (norms)
            measure(parity);
        matrix_format format = work.format;
        int padded = ROUND_UP(units, WARP), n = 0, unit = own_thread();
#pragma unroll 1
        for (;; unit += THREADS) {
            for (; unit >= padded; unit -= padded) // a warp's units are all of one row
                n++;
            if (n >= rows)
                break;
            line.row_landed[n].wait(parity);
            if (norms || format != MATRIX_BF16)
                convert(n, unit, norms, format);
        }
        sync_multipliers();
    }

  private:
    __device__ __forceinline__ uint4 *row(int n) const {
        return reinterpret_cast<uint4 *>(memory + common.input + n * staged_row_bytes(8 * units));
    }

    // A warp to each row.
    __device__ __forceinline__ void measure(unsigned parity) {
        if (int n = own_thread() / WARP; n < rows) {
            line.row_landed[n].wait(parity);
            float squares = 0;
#pragma unroll 4
            for (int unit = own_thread() % WARP; unit < units; unit += WARP)
                squares += squares_of(row(n)[unit]);
            squares = warp_sum(squares);
            if (own_thread() % WARP == 0)
                line.inverse_rms[n] = inverse_rms_of(squares, units, common);
        }
        sync_multipliers();
    }

    __device__ __forceinline__ void convert(int n, int unit, bool norms, matrix_format format) {
        bool is_there = unit < units;
        uint4 values = is_there ? row(n)[unit] : uint4{};
        if (norms && is_there) {
            auto *from = reinterpret_cast<const float4 *>(common.norm_gain) + 2 * unit;
            values = normed(values, {from[0], from[1]}, line.inverse_rms[n]);
        }
        float scale = group_scale(values);
        if (format != MATRIX_BF16)
            values = scaled_unit(values, scale, common.quantise, format == MATRIX_MXFP4);
        if (is_there)
            stage_unit(memory, common, row(n), n, unit, values, scale);
    }

    pipeline &line;
    const job &work;
    const settings &common;
    uint8_t *const memory;
    const int units, rows;
};

} // namespace narrow
