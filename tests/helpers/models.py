"""Plain modules that several test files use."""

from torch import nn


class Function(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def with_ones(model):
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model


class ResidualNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(width)
        self.hidden, self.head = nn.Linear(width, width), nn.Linear(width, 3)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        x = x + self.second(self.norm(self.first(x)).relu_())
        return self.head(self.hidden(x.mean((2, 3))).relu())
