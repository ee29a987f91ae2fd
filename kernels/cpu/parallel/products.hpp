// Matrix products of tables whose lanes are a block's rows, in tiles that fill the registers.
#pragma once

#include "parallel/workspace.hpp"

namespace psi {

constexpr int kGroup = 4;  // a block is a whole number of groups of this many vectors
constexpr int kTileLines = kRegisters == 32 ? 6 : 3;  // a tile has this many times kGroup sums

// A strided view of a matrix of doubles, which is the same for every input row.
struct Matrix {
  const double* data;
  Index line_step, column_step;

  Matrix transposed() const { return {data, column_step, line_step}; }
};

// out[i] = the sum over j of matrix[i, j] in[j]. With kAdds, that is added to out[i].
template <bool kAdds>
PSI_NOINLINE void multiply(const Matrix matrix, const Table in, Index vectors, const Table out) {
  for (Index group = 0; group < vectors; group += kGroup) {
    in_chunks<kTileLines>(0, out.count, [&](auto width, Index first) PSI_INLINED {
      constexpr int kLines = decltype(width)::value;
      Vec sums[kLines][kGroup];
      PSI_UNROLL for (int line = 0; line < kLines; ++line) {
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) sums[line][i] =
            kAdds ? out[first + line][group + i] : Vec{};
      }
      const double* column = matrix.data + first * matrix.line_step;
      const Vec* source = in.data + group;
      for (Index j = 0; j < in.count; ++j, column += matrix.column_step, source += in.width) {
        PSI_UNROLL for (int line = 0; line < kLines; ++line) {
          const Vec entry = splat(column[line * matrix.line_step]);
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) sums[line][i] =
              fma(entry, source[i], sums[line][i]);
        }
      }
      PSI_UNROLL for (int line = 0; line < kLines; ++line) {
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) out[first + line][group + i] = sums[line][i];
      }
    });
  }
}

// Calls use(i, j, sums), where the lanes of sums[k] add up to the inner product of down[i] and
// across[j + k], for k < kGroup. So `across` must be readable up to a multiple of kGroup lines.
// With `upper`, it may leave out what lies below the diagonal.
template <class Use>
PSI_INLINE void for_each_inner_product(const Table down, const Table across, Index vectors,
                                       bool upper, Use&& use) {
  in_chunks<kTileLines>(0, down.count, [&](auto width, Index first) PSI_INLINED {
    constexpr int kLines = decltype(width)::value;
    for (Index j = upper ? first / kGroup * kGroup : 0; j < across.count; j += kGroup) {
      Vec sums[kLines][kGroup];
      PSI_UNROLL for (int line = 0; line < kLines; ++line) {
        PSI_UNROLL for (int k = 0; k < kGroup; ++k) sums[line][k] = Vec{};
      }
      for (Index i = 0; i < vectors; ++i) {
        PSI_UNROLL for (int line = 0; line < kLines; ++line) {
          const Vec entry = down[first + line][i];
          PSI_UNROLL for (int k = 0; k < kGroup; ++k) sums[line][k] =
              fma(entry, across[j + k][i], sums[line][k]);
        }
      }
      PSI_UNROLL for (int line = 0; line < kLines; ++line) use(first + line, j, sums[line]);
    }
  });
}

// Writes those inner products to a matrix whose lines have room for a multiple of kGroup.
PSI_NOINLINE inline void inner_products(const Table down, const Table across, Index vectors,
                                        bool upper, double* out, Index line_step) {
  for_each_inner_product(down, across, vectors, upper,
                         [&](Index i, Index j, const Vec* sums)
                             PSI_INLINED { sum_lanes_of_four(sums, out + i * line_step + j); });
}

// out[j] = in[j] times each row's factor. With kAdds, that is added to out[j].
template <bool kAdds>
void scale_rows(const Table in, const Vec* factors, Index vectors, const Table out) {
  for (Index j = 0; j < in.count; ++j)
    for (Index i = 0; i < vectors; ++i)
      out[j][i] = kAdds ? fma(in[j][i], factors[i], out[j][i]) : in[j][i] * factors[i];
}

// out = the sum over j of a[j] b[j], row by row.
inline void sum_products(const Table a, const Table b, Index vectors, Vec* out) {
  for (Index group = 0; group < vectors; group += kGroup) {
    Vec sums[kGroup] = {};
    for (Index j = 0; j < a.count; ++j) {
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) sums[i] =
          fma(a[j][group + i], b[j][group + i], sums[i]);
    }
    std::copy_n(sums, kGroup, out + group);
  }
}

}  // namespace psi
