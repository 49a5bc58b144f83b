"""Direction labels of the complex dataset, checked against the pixels."""

import numpy as np
import pytest
from scipy import ndimage

from vicl.data.draw.direction import list_direction_drawings

pytestmark = pytest.mark.slow

DRAWINGS = list_direction_drawings(expanded=True)
BASES = {d.group: d for d in DRAWINGS if d.subset == "real"}
SAMPLE = list({(d.mentions, d.label): d for d in DRAWINGS[:240]}.values())
SAMPLE = [d for index, d in enumerate(SAMPLE) if (index + index // 4) % 2]  # every subject and every direction
EDITS = DRAWINGS[160::39]

# A colour that only one end of a subject has, as ranges of hue (degrees), saturation and value.
TAIL_LIGHT = (-8, 8), (0.65, 1), (0.6, 1)
NOSES = {
    "dog": ((-14, -4), (0.35, 0.6), (0.6, 1)),  # the tongue
    "cat": ((65, 85), (0.45, 0.8), (0.5, 1)),  # the eyes
    "duck": ((42, 52), (0.6, 1), (0.7, 1)),  # the beak
}


def compute_centroid(mask):
    return np.argwhere(mask).mean(axis=0)


def classify_heading(offset):
    down, right = offset
    return ("down" if down > 0 else "up") if abs(down) > abs(right) else ("right" if right > 0 else "left")


def read_person(hsv, mask):
    """Classify the direction from the offset between the face and hair centroids, at the head end of `mask`."""
    is_horizontal = mask.any(axis=0).sum() > mask.any(axis=1).sum()
    axis_coordinates = np.indices(mask.shape)[int(is_horizontal)]
    start, end = axis_coordinates[mask].min(), axis_coordinates[mask].max()
    ends = [mask & (np.abs(axis_coordinates - tip) < 0.13 * (end - start)) for tip in (start, end)]
    head = max(ends, key=lambda end_mask: ndimage.distance_transform_edt(end_mask).max())
    skin = head & (hsv[2] > 0.5) & (hsv[1] > 0.25)
    if skin.sum() < 0.2 * head.sum():
        return "back"
    offset = (compute_centroid(skin) - compute_centroid(head & ~skin)) * [is_horizontal, not is_horizontal]
    return classify_heading(offset) if np.abs(offset).max() > 6 else "front"


def read_direction(image, mask, subject):
    hsv = np.moveaxis(np.asarray(image.convert("HSV")) / 255, 2, 0)
    hsv[0] = (hsv[0] * 360 + 180) % 360 - 180
    if subject == "person":
        return read_person(hsv, mask)
    ranges = NOSES.get(subject, TAIL_LIGHT)
    marker_mask = mask & np.all(
        [(low <= band) & (band <= high) for band, (low, high) in zip(hsv, ranges, strict=True)], axis=0
    )
    marker_mask = ndimage.binary_erosion(marker_mask, np.ones((2, 2)))
    if marker_mask.sum() < 5:
        return "back" if subject in NOSES else "front"
    rows, columns = np.nonzero(mask)
    mirrored = np.roll(mask[:, ::-1], round(2 * np.median(columns)) - 511, axis=1)
    if mirrored[mask].mean() > (0.8 if subject in NOSES else 0.97):  # an animal may tilt its head or swing its tail
        return "front" if subject in NOSES else "back"  # a symmetric mask implies a front or back view
    offset = compute_centroid(marker_mask) - compute_centroid(mask)
    offset *= [np.ptp(rows) > np.ptp(columns), np.ptp(rows) < np.ptp(columns)]
    return classify_heading(offset if subject in NOSES else -offset)


@pytest.mark.parametrize("drawing", SAMPLE, ids=lambda d: d.name)
def test_subject_is_uncropped_and_faces_labelled_direction(drawing):
    mask = np.asarray(drawing.outline()) > 127
    assert mask.sum() == mask[6:-6, 6:-6].sum() > 12_000
    assert read_direction(drawing.paint(), mask, drawing.mentions[0]) == drawing.label


@pytest.mark.parametrize("edit", EDITS, ids=lambda d: d.name)
def test_direction_edit_rotates_base_subject_in_same_scene(edit):
    base = BASES[edit.group]
    base_mask, edited_mask = (np.asarray(d.outline()) > 0 for d in (base, edit))
    upright = np.rot90(edited_mask, -1 if (base.label == "right") == (edit.label == "up") else 1)
    if edit.name.endswith("rolled"):
        upright = upright[::-1]
    upright = np.roll(
        upright, np.round(compute_centroid(base_mask) - compute_centroid(upright)).astype(int), axis=(0, 1)
    )
    assert (upright & base_mask).sum() > 0.95 * (upright | base_mask).sum()

    changed = (np.asarray(base.paint()) != np.asarray(edit.paint())).any(axis=2) & ~base_mask & ~edited_mask
    for mask in base_mask, edited_mask:
        bottom_row = np.nonzero(mask)[0].max()
        changed[bottom_row - 26 : bottom_row + 32] = False  # the shadow
    assert not changed.any()


def test_only_up_and_down_are_counterfactual():
    assert all((d.label in ("up", "down")) == (d.subset == "counterfactual") for d in DRAWINGS)
    assert {BASES[d.group].label for d in DRAWINGS[160:]} == {"left", "right"}
