"""What is carried along the paths: path sums, sensitivities, or differences between two sets of weights."""
