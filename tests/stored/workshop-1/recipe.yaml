task: discs
question: What color is the disc?
labels: [green, pink]
subjects: {disc: green}
pictures: 1
generate: A $subject in $label.
edit: Make it $label.
checks: There is one disc.
