"""Color labels of the animal drawings, checked against the pixels."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from vicl.data.draw.colors import list_color_drawings

pytestmark = pytest.mark.slow

PLAIN, EXPANDED = list_color_drawings(), list_color_drawings(expanded=True)
REAL = {d.group: d for d in PLAIN if d.subset == "real"}


def measure_color_proportions(image, mask):
    """Return the proportion of `mask` pixels in each color's HSV range. The ranges do not overlap."""
    hue, saturation, value = (np.asarray(image.convert("HSV"))[mask] / 255 * [360, 1, 1]).T
    color_masks = {
        "green": (hue > 80) & (hue < 150) & (saturation > 0.3) & (value > 0.3),
        "orange": (hue > 20) & (hue < 42) & (saturation > 0.6) & (value > 0.8),
        "brown": (hue > 15) & (hue < 42) & (saturation > 0.35) & (value > 0.25) & (value < 0.68),
        "black": (saturation < 0.35) & (value < 0.3),
        "pink": (hue > 320) & (hue < 350) & (saturation > 0.15) & (saturation < 0.6) & (value > 0.8),
        "red": ((hue > 350) | (hue < 10)) & (saturation > 0.7) & (value > 0.55),
    }
    return {color: pixels.mean() for color, pixels in color_masks.items()}


def check_pair(counterfactual):
    """Assert that each image has one uncropped animal, mostly of the labelled color, and the same background."""
    real = REAL[counterfactual.group]
    alpha = np.asarray(counterfactual.outline())
    mask, images = alpha > 127, [real.paint(), counterfactual.paint()]
    assert np.array_equal(alpha, real.outline())
    assert ndimage.label(mask, np.ones((3, 3)))[1] == 1
    assert mask.sum() == mask[3:-3, 3:-3].sum()
    for drawing, image in zip([real, counterfactual], images, strict=True):
        proportions = measure_color_proportions(image, mask)
        assert proportions.pop(drawing.label) > 0.55
        assert max(proportions.values()) < 0.15
    changed = (np.asarray(images[0]) != np.asarray(images[1])).any(axis=2)
    assert not (changed & (alpha == 0)).any()


@pytest.mark.parametrize("twin", [d for d in PLAIN if d.subset == "counterfactual"][::21], ids=lambda d: d.name)
def test_counterfactual_pair_differs_only_in_labelled_color(twin):
    check_pair(twin)


def test_each_real_image_has_one_counterfactual_with_balanced_colors():
    counterfactuals = [d for d in PLAIN if d.subset == "counterfactual"]
    assert sorted(d.group for d in counterfactuals) == sorted(REAL)
    pairings = Counter((d.prior_cues, d.label, d.role) for d in counterfactuals)
    assert len(pairings) == 60
    assert set(pairings.values()) == {2}


def test_captions_and_prior_cues_name_no_color():
    color_names = {d.label for d in PLAIN} | {"scarlet"}
    assert not [
        d.name for d in EXPANDED for word in color_names if word in " ".join([d.caption, *d.prior_cues]).lower()
    ]
