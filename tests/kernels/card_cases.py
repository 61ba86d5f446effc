"""What the CUDA path must do beyond cases.py. The emulated cards and real ones both run these."""

import numpy as np
import pytest

from gpuyard_kernels.cuda.conveyor import Conveyor

_PRODUCT = """
// Needs capability 7.0.
#include "tensor.cuh"
extern "C" __global__ void product(const half_bits* a, const half_bits* b, int slabs, float* out) {
    float sums[8] = {};
    for (int slab = 0; slab < slabs; ++slab)
        multiply(sums, load_rows(reinterpret_cast<const uint4*>(a) + slab * LINE_PIECES, slabs * LINE_PIECES),
                 load_columns(reinterpret_cast<const uint4*>(b) + slab * LINE_PIECES, slabs * LINE_PIECES));
    for (int i = 0; i < 8; ++i) out[sum_row(i / 2 % 2) * 16 + sum_column(i / 4 * 2 + i % 2)] = sums[i];
}
"""


class SeamCases:
    """They need a `card` fixture."""

    def test_tensor_cores_truncate_within_the_bound(self, card, tmp_path):
        if card.capability < (7, 0):
            pytest.skip("needs a card with tensor cores")
        (tmp_path / "product.cu").write_text(_PRODUCT)
        a, b = np.random.default_rng(0).random((2, 16, 4096)).astype(np.float16)
        out = card.empty((16, 16), np.float32)
        card.launch(tmp_path / "product.cu", "product", 1, 32, (card.upload(a), card.upload(b), np.int32(128), out))
        exact = a.astype(np.float64) @ b.astype(np.float64).T
        assert 0 < np.abs(card.download(out) / exact - 1).max() <= 3 * 4096 * 2.0**-24

    def test_chunks_arrive_whole_and_in_order(self, card):
        values = np.arange(700.0).reshape(100, 7)
        out, conveyor = card.empty(values.shape, np.float32), Conveyor(card, [((16, 7), np.float32)])
        for start in range(0, 100, 16):
            card.copy(out[start : start + 16], *conveyor.send(values[start : start + 16]))
        conveyor.close()
        np.testing.assert_array_equal(card.download(out), values)
