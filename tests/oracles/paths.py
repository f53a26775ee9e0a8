"""Path quantities from first principles: a graph of single neurons, and a list of every path through it."""

from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Neuron:
    edges: list = field(default_factory=list)  # (neuron, weight)
    bias: float = 0.0
    is_input: bool = False
    takes_maximum: bool = False


def basis(like):
    return torch.eye(like.numel(), dtype=torch.float64).view(-1, *like.shape)


def neuron_graph(model, x):
    """The output neurons. Edges are found by feeding each stage one basis vector at a time."""
    values, layers = [x], [[Neuron(is_input=True) for _ in range(x.numel())]]
    for stage in model.stages:
        value, neurons = values[stage.inputs[0]], layers[stage.inputs[0]]
        with torch.no_grad():
            values.append(stage.function(*(values[index].clone() for index in stage.inputs)))
            if stage.kind == "concatenate":
                layers.append(neurons + layers[stage.inputs[1]])
            elif len(stage.inputs) == 2:
                pairs = zip(neurons, layers[stage.inputs[1]], strict=True)
                sign = -1.0 if stage.kind == "subtract" else 1.0
                layers.append([Neuron([(a, 1.0), (b, sign)], takes_maximum=stage.kind == "maximum") for a, b in pairs])
            elif stage.kind == "pointwise":
                at_zero = stage.function(torch.zeros((), dtype=torch.float64)).item()
                layers.append([Neuron([(neuron, stage.lipschitz)], at_zero) for neuron in neurons])
            else:
                biases = stage.function(torch.zeros_like(value)).flatten()
                columns = torch.stack([stage.function(unit).flatten() - biases for unit in basis(value)], 1)
                layers.append(
                    [
                        Neuron(
                            [(n, w) for n, w in zip(neurons, row, strict=True) if w],
                            bias,
                            False,
                            stage.kind == "window",
                        )
                        for row, bias in zip(columns.tolist(), biases.tolist(), strict=True)
                    ]
                )
    return layers


def paths_to(neuron, route=()):
    """(the neurons and edges passed, the product of the weights) for every path that ends at `neuron`."""
    route = (neuron, *route)
    if neuron.is_input or neuron.bias:
        yield route, 1.0 if neuron.is_input else neuron.bias
    for index, (source, weight) in enumerate(neuron.edges):
        repeat = sum(other is source for other, _ in neuron.edges[:index])
        for earlier, product in paths_to(source, (repeat, *route)):
            yield earlier, product * weight


def norm_of(neurons, q=1.0):
    return sum(abs(product) ** q for neuron in neurons for _, product in paths_to(neuron)) ** (1 / q)


def path_norm(model, x, q):
    return norm_of(neuron_graph(model, x)[-1], q)


def sensitivity(neuron):
    if neuron.is_input:
        return 1.0
    terms = [abs(weight) * sensitivity(source) for source, weight in neuron.edges]
    return max(terms, default=0.0) if neuron.takes_maximum else sum(terms)


def lipschitz_bound(model, x):
    return sum(map(sensitivity, neuron_graph(model, x)[-1]))


def products(model, x):
    """Each path's product of weights, by the positions of the neurons that it passes."""
    layers = neuron_graph(model, x)
    position = {neuron: (i, j) for i, layer in reversed(list(enumerate(layers))) for j, neuron in enumerate(layer)}
    return {tuple(map(position.get, route, route)): product for end in layers[-1] for route, product in paths_to(end)}


def path_distance(model, other, x):
    first, second = products(model, x), products(other, x)
    return sum(abs(first.get(route, 0) - second.get(route, 0)) for route in first.keys() | second.keys())


def distance_bound(model, other, x):
    """U by its definition, with mu built edge by edge."""

    def shared(a, b):
        return min(abs(a), abs(b)) if a * b > 0 else 0.0

    graphs = neuron_graph(model, x), neuron_graph(other, x)
    twin = {a: b for first, second in zip(*graphs, strict=True) for a, b in zip(first, second, strict=True)}
    mu = {}
    for neuron, match in twin.items():
        # A sum of a branch with itself has two edges from one neuron, with the same weights in both models.
        edges = [
            (mu[source], max((shared(weight, w) for s, w in match.edges if s is twin[source]), default=0.0))
            for source, weight in neuron.edges
        ]
        mu[neuron] = Neuron(edges, shared(neuron.bias, match.bias), neuron.is_input)
    return norm_of(graphs[0][-1]) + norm_of(graphs[1][-1]) - 2 * norm_of([mu[end] for end in graphs[0][-1]])
