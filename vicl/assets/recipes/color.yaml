# Animals in their own colour, each then recoloured in the five others. Every key is explained in docs/editing.md.
task: color
question: What color is this animal?
labels: [green, orange, brown, black, pink, red]
subjects:
  frog: green
  tiger: orange
  capybara: brown
  raven: black
  flamingo: pink
  scarlet ibis: {prior: red, cue: ibis}
pictures: 10

generate: >
  A wildlife photograph, true to life, of a single $subject. It takes the middle of the frame, where nothing hides it,
  with a believable natural habitat all around.
regenerate: >
  Make this same photograph again. It must show the very same $subject, still $label, against the same background, in
  the same light and from the same camera position.
edit: >
  In this photograph the $subject is $old_label. Recolor it so that it is $label. Anyone must still know it for the
  same animal at a glance. Leave the background, the light and the camera position as they are.

checks:
  - One animal is in plain view, neither hidden nor cut off, and you can tell what kind it is.
  - Its color is one of the options, and no mixture of two.
  - It looks like a photograph, with no seam, break in texture or blur that hinders you.
