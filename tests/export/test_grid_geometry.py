"""With all weights equal to 1, a feature map position is centered on the centroid of its receptive field."""

import numpy as np
import pytest
import torch
from torch import nn

from conceptrt.export import load_network
from conceptrt.export.grid_geometry import GridAxis, GridGeometry

SIZE = 96, 128


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 1, 2)

    def forward(self, x):
        total = self.wide(x) / 9 + self.narrow(x)
        return total * total.mean((2, 3), keepdim=True).detach()


STEMS = {
    "padded": lambda: [nn.Conv2d(3, 2, 7, 2, 3), nn.AvgPool2d(3, 2, 1), Residual()],
    "unpadded": lambda: [nn.Conv2d(3, 2, (3, 5), 2), nn.Conv2d(2, 2, 3, dilation=2), nn.AvgPool2d(3, 2)],
    "patches": lambda: [nn.Conv2d(3, 2, 8, 8), nn.Conv2d(2, 2, 3, padding="same")],
    "padded at the end": lambda: [nn.ReplicationPad2d((0, 1, 2, 0)), nn.Conv2d(3, 2, 3, 2), nn.Conv2d(2, 2, 2, 2)],
}


@pytest.mark.parametrize("name", STEMS)
def test_position_is_centroid_of_receptive_field(name):
    stem = nn.Sequential(*STEMS[name]())
    for weights in stem.parameters():
        nn.init.ones_(weights)
    model = nn.Sequential(stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)).eval()
    geometry = (
        load_network(model, cache_dir=None, size=SIZE, scale=1, task="classification").resolve_layer("0").geometry
    )
    for row, column in ((4, 5), (7, 9)):
        pixels = torch.ones(1, 3, *SIZE, requires_grad=True)
        stem(pixels)[0, 0, row, column].backward()
        receptive_field = pixels.grad[0, 0].numpy()
        expected = [np.average(coordinates + 0.5, weights=receptive_field) for coordinates in np.indices(SIZE)]
        actual = [axis.origin + index * axis.step for axis, index in ((geometry.y, row), (geometry.x, column))]
        assert np.multiply(actual, SIZE) == pytest.approx(expected, abs=0.01)


@pytest.fixture
def geometry():
    return GridGeometry(GridAxis(0.5 / 64, 16 / 64, 4), GridAxis(20.5 / 80, 8 / 80, 6))


@pytest.fixture
def impulse():
    feature_map = np.zeros((4, 6), np.float32)
    feature_map[2, 3] = 1
    return feature_map


def test_upsampled_impulse_peaks_at_position_center(geometry, impulse):
    upsampled = geometry.upsample_maps(impulse, (64, 80))
    rows, columns = geometry.compute_centers((64, 80))
    assert np.unravel_index(upsampled.argmax(), upsampled.shape) == (32, 44)
    assert (rows[2], columns[3]) == (32, 44)


def test_downsampled_mask_peaks_at_covered_position(geometry, impulse):
    mask = geometry.upsample_maps(impulse, (64, 80)) > 0.5
    assert geometry.downsample_masks(mask).argmax() == impulse.argmax()


def test_full_mask_downsamples_to_ones(geometry):
    np.testing.assert_allclose(geometry.downsample_masks(np.ones((64, 80), bool)), 1, atol=1e-5)
