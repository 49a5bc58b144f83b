# Subjects from EgoOrientBench, some then turned to face up and down. Every key is explained in docs/editing.md.
# Give the benchmark's JSON file, or a folder of your own, with --source.
task: direction
question: Seen from the camera, which way is the $subject facing?
labels:
  front: {facing: toward the camera}
  back: {facing: away from the camera}
  left: {facing: the left of the frame}
  right: {facing: the right of the frame}
  up: {facing: straight up, edge: top, pose: standing on its rear end}
  down: {facing: straight down, edge: bottom, pose: standing on its front end}
words: {front: face or front end}
subjects:
  bird: {front: beak}
  person: {front: face}
  car: {front: hood}
source_labels: [front, back, left, right]
pictures: 50
edited: 100
edit_to: [up, down]

regenerate: >
  Make this same photograph again. It must show the very same $subject, still facing $facing, against the same
  background, in the same light and from the same camera position.
edit: >
  Retouch this photograph so that the $subject faces $facing. It is $pose, and its $front points at the $edge edge of
  the frame. It stays in plain view, and anyone must still know it for what it is. It must pass for a real photograph.
  Leave its size, the background, the light and the camera position as they are.

checks:
  - The thing that is asked about is in plain view, neither hidden nor cut off, and there is only one of it.
  - It faces exactly one of the options. A three-quarter view, or a head turned another way than the body, fails.
  - It looks like a photograph, with no seam, break in texture or blur that hinders you.
