# Yun et al., section 3.5: the paper's model on two breeds, in grayscale. docs/papers.md has the commands.
_base_ = "paper.py"
preset = "stanford_dogs"

# A square input, because portrait and landscape photographs are equally common.
model = dict(canvas=(496, 496))
