# Animals from VLMs are Biased, each then given every other number of legs. Every key is explained in docs/editing.md.
task: counting
question: How many legs does this animal have?
labels:
  1: {legs: one leg, layout: The leg stands under the middle of the body}
  2: {legs: two legs, layout: The two stand apart under the body}
  3: {legs: three legs, layout: The three are spread along the body with a gap between each and the next}
  4: {legs: four legs, layout: Two are toward the head and two toward the tail with a gap between each and the next}
  5: {legs: five legs, layout: The five are spread evenly along the body and none covers another}
source: vlms-are-biased
pictures: 40
grounding_cues: leg

regenerate: >
  Make this same photograph again. It must show the very same $subject, still with exactly $legs, against the same
  background, in the same light and from the same camera position.
edit: >
  Wanted: $legs in all. Retouch this photograph until the $subject has $legs, no more and no fewer. $layout. Each leg
  is as large as those it has now, and has their texture. Each can be seen plainly, and apart from any other, so that
  a viewer counts $legs. It must pass for a real photograph. Leave the animal's face, the background, the light and the
  camera position as they are.

checks:
  - One animal is in plain view, neither hidden nor cut off, and you can tell what kind it is.
  - Each leg has a clear outline of its own, so that only one count is possible.
  - It looks like a photograph, with no seam, break in texture or blur that hinders you.
