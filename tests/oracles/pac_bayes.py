"""The certificate by its definition."""

import math

from scipy.optimize import brentq
from torch.distributions import Normal


def binary_kl(q, p):
    return sum(a * math.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a)


def error_upper(errors, examples, log_ratio, delta):
    limit = max(0, log_ratio + math.log(2 * math.sqrt(examples) / delta)) / examples
    error, top = errors / examples, 1 - 1e-15
    if error == 1 or binary_kl(error, top) <= limit:
        return 1.0
    return brentq(lambda p: binary_kl(error, p) - limit, max(error, 1e-300), top, xtol=1e-14) if limit else error


def log_ratio(drawn, prior, trained, fraction, scale):
    """Of the posterior's density to the prior's, at the drawn weights. The three are dicts of tensors."""
    total = 0.0
    for name in trained:
        weight, start, end = (side[name].detach().cpu().double() for side in (drawn, prior, trained))
        posterior = Normal(start + fraction * (end - start), scale)
        total += float((posterior.log_prob(weight) - Normal(start, scale).log_prob(weight)).sum())
    return total
