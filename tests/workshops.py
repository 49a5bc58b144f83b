"""Modified recipes and scripted annotators, for tests only."""

import yaml

from vicl.editing.annotations import AnnotationSession
from vicl.editing.recipes import RECIPES
from vicl.editing.workshop import Workshop


def write_recipe(directory, name="color", **changes):
    """Write a copy of a shipped recipe, with the keys in `changes` overridden."""
    path = directory / f"{name}-recipe.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(RECIPES[name].read_text()) | changes, sort_keys=False))
    return path


def annotate_all(directory, annotator, say=lambda example: (example["label"], True), **options):
    """Annotate every candidate. By default, submit its intended label and pass the quality checks."""
    examples = {candidate.id: candidate.call.example for candidate in Workshop(directory).list_candidates()}
    session = AnnotationSession(directory, annotator, **options)
    while sheet := session.sheet():
        session.answer(sheet.id, *say(examples[sheet.id]))
