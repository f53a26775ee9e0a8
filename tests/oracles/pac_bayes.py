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


def binomial_upper(errors, examples, delta):
    """The error rate at which at most this many errors have the probability `delta`, from the binomial sum itself."""

    def log_tail(p):
        terms = [
            math.log(math.comb(examples, k)) + k * math.log(p) + (examples - k) * math.log1p(-p)
            for k in range(errors + 1)
        ]
        return max(terms) + math.log(math.fsum(math.exp(term - max(terms)) for term in terms))

    top = 1 - 1e-15
    if errors == examples or log_tail(top) >= math.log(delta):
        return 1.0
    return brentq(lambda p: log_tail(p) - math.log(delta), 1e-300, top, xtol=1e-14)


def certified_upper(errors, examples, certificate, delta):
    """The prior's own certificate has no noise, and gets the exact tail."""
    if certificate.scale == 0:
        return binomial_upper(errors, examples, delta)
    return error_upper(errors, examples, certificate.log_ratio, delta)
