"""The traffic signs, checked from their pixels."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage, spatial

from vicl.data.draw.signs import list_shape_drawings

pytestmark = pytest.mark.slow

SIGNS = list_shape_drawings()
REAL = {d.group: d for d in SIGNS if d.subset == "real"}
COUNTERFACTUALS = [d for d in SIGNS if d.subset == "counterfactual"]
SAMPLE = list({(d.prior_cues, d.label): d for d in COUNTERFACTUALS}.values())[::2]  # every sign and every shape


def find_plate(image):
    """Return the mask enclosed by the dark border, excluding the post. No background has a dark pixel."""
    enclosed = ndimage.binary_fill_holes(np.asarray(image).max(axis=2) < 125)
    return ndimage.maximum_filter1d(ndimage.minimum_filter1d(enclosed, 23, axis=1), 23, axis=1)


def read_shape(plate):
    """Classify the shape by its number of long straight sides."""
    edge = np.argwhere(plate & ~ndimage.binary_erosion(plate))
    corners = edge[spatial.ConvexHull(edge).vertices] @ [1j, 1]
    edge_vectors = np.roll(corners, 1) - corners
    lengths, sides = np.abs(edge_vectors) / np.abs(edge_vectors).sum(), []
    while True:  # a side is a set of parallel hull edges that covers at least 8% of the perimeter
        is_parallel = np.abs(np.angle(edge_vectors[:, None] / edge_vectors)) < np.radians(6)
        best = (is_parallel @ lengths).argmax()
        if lengths[is_parallel[best]].sum() < 0.08:
            break
        sides.append(np.angle(edge_vectors[best]))
        lengths[is_parallel[best]] = 0
    if len(sides) == 4:
        return "rectangle" if np.cos(4 * sides[0]) > 0 else "diamond"
    return {0: "circle", 3: "triangle", 5: "pentagon", 8: "octagon"}.get(len(sides))


@pytest.mark.parametrize("twin", SAMPLE, ids=lambda d: d.name)
def test_counterfactual_sign_differs_only_in_shape(twin):
    pair = REAL[twin.group], twin
    images = [d.paint() for d in pair]
    plates = [find_plate(image) for image in images]
    outlines = [np.asarray(d.outline()) > 127 for d in pair]
    assert [read_shape(plate) for plate in plates] == [twin.prior_label, twin.label]
    assert plates[0].sum() == pytest.approx(plates[1].sum(), rel=0.05)
    for plate, outline in zip(plates, outlines, strict=True):
        assert (plate & outline).sum() > 0.92 * (plate | outline).sum()
        assert outline.sum() == outline[8:-8, 8:-8].sum()

    changed = np.abs(np.subtract(*images, dtype=int)).max(axis=2) > 16  # above the antialiasing error
    assert not changed[~ndimage.maximum_filter(outlines[0] | outlines[1], 11)].any()
    border = 38 if twin.prior_cues == ("yield sign",) else 14
    assert not changed[ndimage.distance_transform_edt(outlines[0] & outlines[1]) > border].any()


def test_each_sign_takes_each_other_shape_twice_in_each_role():
    counts = Counter((d.prior_cues, d.label, d.role) for d in COUNTERFACTUALS)
    assert (len(counts), set(counts.values())) == (60, {2})
    assert sorted(d.group for d in COUNTERFACTUALS) == sorted(REAL)


def test_prior_label_equals_label_only_for_real_signs():
    assert all((d.label == d.prior_label) == (d.subset == "real") for d in list_shape_drawings(expanded=True))
