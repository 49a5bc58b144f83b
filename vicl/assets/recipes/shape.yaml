# Traffic signs in their own shape, each then cut to the five others. Every key is explained in docs/editing.md.
task: shape
question: What is the shape of the traffic sign?
labels:
  circle: {outline: a circle}
  triangle: {outline: a triangle}
  rectangle: {outline: a rectangle}
  pentagon: {outline: a pentagon with five straight sides}
  octagon: {outline: an octagon with eight straight sides}
  diamond: {outline: "a diamond, that is, a square standing on one corner"}
subjects:
  stop sign: octagon
  yield sign: triangle
  railroad crossing ahead sign: {prior: circle, cue: railroad crossing sign}
  school zone crossing sign: {prior: pentagon, cue: school crossing sign}
  speed limit sign: rectangle
  warning sign: diamond
pictures: 10

generate: >
  A photograph, true to life, of one $subject for road traffic. Its outline is $outline. It takes the middle of the
  frame, in a believable outdoor place, and all its lettering and symbols are easy to read.
regenerate: >
  Make this same photograph again. It must show the very same $subject, its outline still $outline, against the same
  background, in the same light and from the same camera position.
edit: >
  The $subject in this photograph has the $old_label as its outline. Recut it so that its outline is $outline, and that
  new outline is plain to see. Its lettering, colors and symbols stay exactly the same. Leave the background, the light
  and the camera position as they are.

checks:
  - One sign is in plain view, neither hidden nor cut off, and its lettering and symbols can be read.
  - Its outline is one of the options, and no mixture of two.
  - It looks like a photograph, with no seam, break in texture or blur that hinders you.
