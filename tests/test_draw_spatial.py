"""The labels of the complex spatial set, checked against the pixels."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from vicl.data.draw.spatial import list_spatial_drawings
from vicl.data.draw.spatial_primitives import Thing

pytestmark = pytest.mark.slow

DRAWINGS = list_spatial_drawings(expanded=True)
BASES = {d.group: d for d in DRAWINGS if d.subset == "real"}
SAMPLE = DRAWINGS[::13]


def render_single_object(drawing, name):
    """Render only the object `name`, and return its mask and the image pixels."""
    draw = Thing.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Thing, "draw", lambda scene_object, seed: draw(scene_object, seed) if scene_object.name == name else ""
        )
        mask = np.asarray(drawing.outline()) > 127
        return mask, np.asarray(drawing.paint()).astype(int)


def compute_bounds(mask):
    ys, xs = np.nonzero(mask)
    return xs.min(), ys.min(), xs.max(), ys.max()


@pytest.mark.parametrize("drawing", SAMPLE, ids=lambda d: d.name)
def test_objects_are_visible_and_in_labelled_relation(drawing):
    (a, only_a), (b, only_b) = (render_single_object(drawing, name) for name in drawing.mentions)
    (a_left, a_top, a_right, a_bottom), (b_left, b_top, b_right, b_bottom) = compute_bounds(a), compute_bounds(b)
    assert (a | b).sum() == (a | b)[4:-4, 4:-4].sum()
    overlap_fraction = (a & b).sum() / min(a.sum(), b.sum())
    nested = (a_left - b_left) * (a_right - b_right) < 0
    if a_right + 10 < b_left or b_right + 10 < a_left:
        assert abs(a_bottom - b_bottom) < 6
        assert drawing.label == ("left" if a_left < b_left else "right")
    elif nested and abs(a_bottom - b_bottom) > 0.55 * min(a_bottom - a_top, b_bottom - b_top):
        assert (ndimage.binary_dilation(a, iterations=2) & b).any()
        assert drawing.label == ("top" if a_bottom < b_bottom else "bottom")
    else:
        image = np.asarray(drawing.paint()).astype(int)
        is_a_in_front = abs(image - only_a)[a & b].sum() < abs(image - only_b)[a & b].sum()
        assert drawing.label == ("front" if is_a_in_front else "behind")
        assert (a_bottom - b_bottom if is_a_in_front else b_bottom - a_bottom) > 20
        assert overlap_fraction > 0.12
        assert (a & b).sum() < 0.5 * (b if is_a_in_front else a).sum()


@pytest.mark.parametrize("twin", [d for d in SAMPLE[::2] if d.subset == "counterfactual"], ids=lambda d: d.name)
def test_counterfactual_only_moves_objects_of_base_image(twin):
    base = BASES[twin.group]
    assert (twin.mentions, twin.caption) == (base.mentions, base.caption)
    assert twin.label != base.label
    for name in twin.mentions:
        assert render_single_object(twin, name)[0].sum() == pytest.approx(
            render_single_object(base, name)[0].sum(), rel=0.04
        )
    object_mask = (np.asarray(twin.outline()) > 0) | (np.asarray(base.outline()) > 0)
    changed = (np.asarray(twin.paint()) != np.asarray(base.paint())).any(axis=2) & ~object_mask
    assert not changed[: compute_bounds(object_mask)[3] - 90].any()  # the rows below contain shadows


def test_object_pair_and_mention_order_do_not_predict_label():
    drawings = list_spatial_drawings()
    for mentions in {d.mentions for d in drawings}:
        labels = Counter(d.label for d in drawings if d.mentions == mentions)
        assert max(labels.values()) <= 0.6 * labels.total()
    assert len({(d.label, d.subset) for d in drawings}) == 12


def test_real_and_counterfactual_arrangements_are_disjoint():
    real_arrangements = {(d.mentions, d.label) for d in BASES.values()}
    assert not real_arrangements & {(d.mentions, d.label) for d in DRAWINGS if d.subset == "counterfactual"}
