"""The layers that a program is compiled to. Each works on flat tensors with one row per example."""
