import numpy as np

from conceptrt.engine.attribution.ablation import Ablation


def test_shift_moves_the_mask_and_preserves_its_area():
    masks = [np.random.default_rng(0).random((3, 9, 11)) < 0.2]
    ablation = Ablation(0, frozenset([0, 2]))
    mask, shifted_mask = ablation.compute_mask(masks), ablation._replace(shift=(4, 7)).compute_mask(masks)
    assert shifted_mask.sum() == mask.sum() == (masks[0][0] | masks[0][2]).sum()
    assert not np.array_equal(shifted_mask, mask)
