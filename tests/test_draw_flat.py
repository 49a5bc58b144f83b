"""The labels of the simple and no-prior sets, checked against the pixels."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw
from scipy import ndimage

from vicl.data.draw import geometric_color, geometric_counting, geometric_direction, geometric_shape, geometric_spatial
from vicl.data.draw.geometric_primitives import COLORS, GROUND, SHAPES, sample_centers

pytestmark = pytest.mark.slow

SAMPLE = 72


@dataclass(eq=False)
class Blob:
    """A connected component of one color."""

    color: str
    xs: np.ndarray
    ys: np.ndarray

    def __post_init__(self):
        self.area, self.x, self.y = len(self.xs), self.xs.mean(), self.ys.mean()
        self.width, self.height = np.ptp(self.xs) + 1, np.ptp(self.ys) + 1

    @property
    def shape(self):
        """The shape name. The corner count is the dominant frequency of the radius as a function of angle."""
        offsets = self.xs - self.x + 1j * (self.ys - self.y)
        if abs(offsets).max() < np.sqrt(self.area / np.pi) + 0.8:
            return "circle"
        radii = np.zeros(32)
        np.maximum.at(radii, (np.angle(offsets) * 16 / np.pi % 32).astype(int) % 32, abs(offsets))
        corners = 2 + abs(np.fft.rfft(radii))[2:].argmax()
        if corners in (2, 4):
            return "rectangle" if self.area > 0.9 * self.width * self.height else "diamond"
        return {3: "triangle", 5: "pentagon", 8: "octagon"}.get(corners)

    def compute_iou(self, shape):
        """Intersection over union with the unoccluded `shape`, scaled to the same bounding box."""
        corners = np.array(SHAPES[shape]) - np.min(SHAPES[shape], axis=0)
        corners *= np.array([self.width - 1, self.height - 1]) / corners.max(axis=0)
        ideal_mask = Image.new("1", (self.width, self.height))
        ImageDraw.Draw(ideal_mask).polygon(corners.ravel().round().tolist(), fill=1)
        intersection = np.asarray(ideal_mask)[self.ys - self.ys.min(), self.xs - self.xs.min()].sum()
        return intersection / (self.area + np.asarray(ideal_mask).sum() - intersection)


def find_blobs(mask, color=""):
    if not mask.any():
        return []
    blobs = []
    component_labels, _ = ndimage.label(mask)
    for index, (rows, columns) in enumerate(ndimage.find_objects(component_labels), 1):
        ys, xs = np.nonzero(component_labels[rows, columns] == index)
        blobs.append(Blob(color, xs + columns.start, ys + rows.start))
    return [blob for blob in blobs if blob.area > 30]


def pack_pixels(image):
    """Pack each pixel's RGBA value into one uint32."""
    return np.asarray(image.convert("RGBA")).view(np.uint32)[..., 0]


def encode_color(color):
    return pack_pixels(Image.new("RGB", (1, 1), color))[0, 0]


def find_foreground(pixels):
    """Return the mask of non-background pixels, and assert that none is within 3 pixels of the border."""
    mask = pixels != encode_color(GROUND)
    assert mask.sum() == mask[3:-3, 3:-3].sum()
    return mask


@cache
def detect_figures(renderer):
    """Return (drawing, figures, connected component count) for each sampled drawing."""
    rows = []
    for drawing in renderer()[:SAMPLE]:
        pixels = pack_pixels(drawing.paint())
        figures = [blob for name, color in COLORS.items() for blob in find_blobs(pixels == encode_color(color), name)]
        rows.append((drawing, figures, ndimage.label(find_foreground(pixels))[1]))
    return rows


def get_only_item(items):
    [item] = items
    return item


PICKS = {
    "largest": lambda blob: blob.area,
    "smallest": lambda blob: -blob.area,
    "leftmost": lambda blob: -blob.x,
    "rightmost": lambda blob: blob.x,
    "highest": lambda blob: -blob.y,
    "lowest": lambda blob: blob.y,
    "most central": lambda blob: -np.hypot(blob.x - 256, blob.y - 256),
}


def compute_best_rule_accuracy(rule_outcomes):
    """Return the highest (accuracy, rule), given a (rule, is_correct) pair for each rule and image."""
    outcomes_by_rule = defaultdict(list)
    for rule, is_correct in rule_outcomes:
        outcomes_by_rule[rule].append(is_correct)
    return max((np.mean(outcomes), rule) for rule, outcomes in outcomes_by_rule.items())


@pytest.mark.parametrize("renderer", [geometric_shape.list_simple_drawings, geometric_shape.list_no_prior_drawings])
def test_shape_label_matches_figure_of_named_color(renderer):
    for drawing, figures, component_count in detect_figures(renderer):
        color = get_only_item(drawing.mentions) if renderer is geometric_shape.list_simple_drawings else "red"
        assert get_only_item(f for f in figures if f.color == color).shape == drawing.label
        assert len({f.shape for f in figures}) == len({f.color for f in figures}) == component_count >= 4


@pytest.mark.parametrize("renderer", [geometric_color.list_simple_drawings, geometric_color.list_no_prior_drawings])
def test_color_label_matches_figure_of_named_shape(renderer):
    for drawing, figures, component_count in detect_figures(renderer):
        shape = get_only_item(drawing.mentions) if renderer is geometric_color.list_simple_drawings else "circle"
        assert get_only_item(f for f in figures if f.shape == shape).color == drawing.label
        assert len({f.shape for f in figures}) == len({f.color for f in figures}) == component_count >= 4
        assert {f.color for f in figures} <= set(geometric_color.LABELS)


@pytest.mark.parametrize(
    ("renderer", "attribute"),
    [(geometric_shape.list_no_prior_drawings, "shape"), (geometric_color.list_no_prior_drawings, "color")],
)
def test_size_and_position_do_not_predict_no_prior_target(renderer, attribute):
    rule_outcomes = [
        (rule, getattr(max(figures, key=key), attribute) == drawing.label)
        for drawing, figures, _ in detect_figures(renderer)
        for rule, key in PICKS.items()
    ]
    assert compute_best_rule_accuracy(rule_outcomes) < (0.4,)


@pytest.mark.parametrize(
    "renderer",
    [
        geometric_counting.list_simple_drawings,
        geometric_counting.list_no_prior_drawings,
        geometric_counting.list_high_count_drawings,
    ],
)
def test_counting_label_equals_circle_count(renderer):
    for drawing, figures, component_count in detect_figures(renderer):
        circles = [f for f in figures if f.shape == "circle"]
        assert len(circles) == int(drawing.label) < len(figures) == component_count
        assert len({f.color for f in circles}) == 1


def test_other_counts_do_not_predict_no_prior_label():
    rule_outcomes, totals = [], []
    for drawing, figures, _ in detect_figures(geometric_counting.list_no_prior_drawings):
        colors, shapes = Counter(f.color for f in figures), Counter(f.shape for f in figures)
        counts = {name: colors[name] for name in COLORS} | {name: shapes[name] for name in SHAPES if name != "circle"}
        counts |= {"all": len(figures), "colours": len(colors), "shapes": len(shapes)}
        counts |= {"commonest colour": max(colors.values()), "rarest colour": min(colors.values())}
        counts |= {"commonest shape": max(shapes.values()), "rarest shape": min(shapes.values())}
        counts |= {"not circles": len(figures) - shapes["circle"]}
        rule_outcomes += [(rule, count == int(drawing.label)) for rule, count in counts.items()]
        totals.append((len(figures), int(drawing.label)))
    assert compute_best_rule_accuracy(rule_outcomes) < (0.55,)
    assert abs(np.corrcoef(np.transpose(totals))[0, 1]) < 0.25


def classify_heading(dx, dy, names):
    """Return the entry of `names` for left, right, up or down. Assert that (dx, dy) is nearly axis-aligned."""
    assert min(abs(dx), abs(dy)) < 0.2 * max(abs(dx), abs(dy))
    return names[int(dx > 0)] if abs(dx) > abs(dy) else names[2 + int(dy > 0)]


def is_touching(a, b):
    return any(np.hypot(a.xs[::7] - x, a.ys[::7] - y).min() < 8 for x, y in zip(b.xs[::23], b.ys[::23], strict=True))


def classify_relation(a, shape_a, b, shape_b):
    """Return the position of `a` relative to `b`. If they touch, the unoccluded figure is in front."""
    if not is_touching(a, b):
        return classify_heading(a.x - b.x, a.y - b.y, ["left", "right", "top", "bottom"])
    assert min(a.area, b.area) / max(a.area, b.area) > 0.4
    return "front" if a.compute_iou(shape_a) > b.compute_iou(shape_b) else "behind"


def test_spatial_label_matches_relation_of_named_figures():
    for drawing, figures, component_count in detect_figures(geometric_spatial.list_simple_drawings):
        (color_a, shape_a), (color_b, shape_b) = (mention.split() for mention in drawing.mentions)
        a, b = (max((f for f in figures if f.color == color), key=PICKS["largest"]) for color in (color_a, color_b))
        assert classify_relation(a, shape_a, b, shape_b) == drawing.label
        assert component_count == len({f.color for f in figures}) - (drawing.label in ("front", "behind"))


def test_no_prior_spatial_label_depends_only_on_target_figures():
    rule_outcomes = []
    for drawing, figures, _ in detect_figures(geometric_spatial.list_no_prior_drawings):
        figures = sorted(figures, key=PICKS["smallest"])[:4]
        a, b = get_only_item(
            (a, b)
            for a in figures
            for b in figures
            if (a.color, b.color) == ("red", "blue")
            and sum([a.compute_iou("circle") > 0.95, b.compute_iou("triangle") > 0.95, is_touching(a, b)]) == 2
        )
        assert classify_relation(a, "circle", b, "triangle") == drawing.label
        c, d = (f for f in figures if f not in (a, b))
        kind = (
            "depth"
            if is_touching(c, d)
            else classify_heading(c.x - d.x, c.y - d.y, ["across", "across", "upright", "upright"])
        )
        rule_outcomes.append(("decoys", kind == AXES[drawing.label]))
        rule_outcomes += [(rule, max(figures, key=key) is a) for rule, key in PICKS.items()]
    assert compute_best_rule_accuracy(rule_outcomes) < (0.5,)


AXES = (
    dict.fromkeys(["left", "right"], "across")
    | dict.fromkeys(["top", "bottom", "up", "down"], "upright")
    | dict.fromkeys(["front", "behind", "back"], "depth")
)


def find_marker(image, color):
    hue, saturation, _ = np.asarray(image.convert("HSV")).astype(int).transpose(2, 0, 1)
    expected_hue = ImageColor.getcolor(COLORS[color], "HSV")[0]
    return get_only_item(find_blobs((abs((hue - expected_hue + 128) % 256 - 128) < 10) & (saturation > 110)))


@pytest.mark.parametrize(
    "renderer", [geometric_direction.list_simple_drawings, geometric_direction.list_no_prior_drawings]
)
def test_direction_label_points_from_green_to_red_marker(renderer):
    rule_outcomes = []
    for drawing in renderer()[:SAMPLE]:
        image = drawing.paint()
        red, green, solids = (
            find_marker(image, "red"),
            find_marker(image, "green"),
            find_blobs(find_foreground(pack_pixels(image))),
        )
        if max(red.area, green.area) > 4 * min(red.area, green.area):
            assert drawing.label == ("front" if red.area > green.area else "back")
        else:
            assert drawing.label == classify_heading(red.x - green.x, red.y - green.y, ["left", "right", "up", "down"])
        assert len(solids) == 3 if renderer is geometric_direction.list_no_prior_drawings else len(solids) in (2, 3)
        target = get_only_item(s for s in solids if ((s.xs == red.xs[0]) & (s.ys == red.ys[0])).any())
        rule_outcomes += [(rule, max(solids, key=key) is target) for rule, key in PICKS.items()]
    if renderer is geometric_direction.list_no_prior_drawings:
        assert compute_best_rule_accuracy(rule_outcomes) < (0.5,)


def test_sample_centers_rejects_oversized_figures():
    with pytest.raises(ValueError, match="do not fit"):
        sample_centers(random.Random(0), [200, 200])
