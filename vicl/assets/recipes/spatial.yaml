# Pairs of objects from What'sUp, COCO-spatial and GQA-spatial, some then put in relations that a language model finds
# unnatural. Every key is explained in docs/editing.md. Give their JSON files, or a folder of your own, with --source.
task: spatial
question: Where is the $subject relative to the $other?
labels:
  left: {relation: to the left of}
  right: {relation: to the right of}
  front: {relation: in front of}
  behind: {relation: behind}
  top: {relation: on top of}
  bottom: {relation: underneath}
source_labels: [left, right, front, behind]
pictures: 50
edited: 100
proposals: 2
caption: The $subject and the $other.

regenerate: >
  Make this same photograph again. It must show the very same $subject and $other, the $subject still $relation the
  $other, against the same background, in the same light and from the same camera position.
propose: |
  A photograph has this caption: the $subject $relation the $other

  Rewrite the caption so that it describes an arrangement that one would hardly ever see. Keep both objects, their
  names and their order. Swap only the words "$relation", for whichever of these sounds strangest: $choices.
  Give $count different captions, the strangest first, one to a line, and nothing else.
edit: >
  Rearrange this photograph so that, as the viewer sees it, the $subject is $relation the $other. The whole of both
  stays in view. It must pass for a real photograph. Leave the look of both objects, the background and the light as
  they are.

checks:
  - Both things are in plain view, neither hidden nor cut off, and there is only one of each.
  - Exactly one of the options describes where the first is.
  - It looks like a photograph, with no seam, break in texture or blur that hinders you.
