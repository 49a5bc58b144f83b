"""Leg count labels, checked against the pixels."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from vicl.data.draw.legs import list_counting_drawings

pytestmark = pytest.mark.slow

PLAIN, EXPANDED = list_counting_drawings(), list_counting_drawings(expanded=True)
REAL = {d.group: d for d in PLAIN if d.subset == "real"}


def get_name(drawing):
    return drawing.name


def check_legs(drawing):
    """Assert one uncropped animal whose legs are separate components up to 55 pixels above the ground."""
    mask = np.asarray(drawing.outline()) > 127
    assert ndimage.label(mask, np.ones((3, 3)))[1] == 1
    assert mask.sum() == mask[3:-3, 3:-3].sum()
    bottom_row = np.flatnonzero(mask.any(axis=1))[-1]
    for height in (20, 40, 55):
        components, count = ndimage.label(ndimage.binary_dilation(mask[bottom_row - height :], iterations=2))
        assert count == int(drawing.label)
        assert all(rows.start == 0 and rows.stop > height - 8 for rows, _ in ndimage.find_objects(components))


def check_edit(drawing):
    """Assert that the edit changes only the animal's pixels, and that one outline contains the other."""
    real = REAL[drawing.group]
    fewer_legs_mask, more_legs_mask = (np.asarray(d.outline()) for d in sorted([real, drawing], key=lambda d: d.label))
    changed = (np.asarray(real.paint()) != np.asarray(drawing.paint())).any(axis=2)
    assert changed.sum() > 300
    assert not (changed & ~ndimage.binary_dilation(more_legs_mask > 0)).any()
    assert not changed[:250].any()
    assert not ((fewer_legs_mask > 200) & (more_legs_mask < 50)).any()


@pytest.mark.parametrize("drawing", EXPANDED[::21], ids=get_name)
def test_outline_leg_count_equals_label(drawing):
    check_legs(drawing)


@pytest.mark.parametrize("drawing", [d for d in EXPANDED if d.subset == "counterfactual"][::71], ids=get_name)
def test_leg_edit_changes_only_leg_pixels(drawing):
    check_edit(drawing)


def test_birds_and_mammals_share_the_counterfactual_labels():
    counts = Counter((d.prior_label, d.label) for d in PLAIN)
    counterfactual_counts = {(prior, label): 20 for prior in "24" for label in "135"}
    assert counts == counterfactual_counts | {("2", "2"): 30, ("4", "4"): 30, ("2", "4"): 10, ("4", "2"): 10}
    assert set(Counter((d.prior_cues, d.role) for d in PLAIN).values()) == {10}


def test_each_drawing_matches_metadata_of_its_real_image():
    assert len(REAL) == 60
    for d in EXPANDED:
        real = REAL[d.group]
        assert (d.role, d.caption, d.prior_label) == (real.role, real.caption, real.label)
