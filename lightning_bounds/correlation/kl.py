"""What correlations in a Gaussian posterior add to its KL from an uncorrelated prior of the same variances.

The formulas are exact. With a correlation measured on one set of weights they are diagnostics.
"""

import math


def within_layer_kl(correlation: float, units: int, inputs: int) -> float | None:
    """-(M / 2) ((N - 1) ln(1 - rho) + ln(1 + (N - 1) rho)), for N units of M incoming weights each.

    The weights of any two units on the same input have correlation rho. At 1, up to the rounding of float32, the KL
    is infinite and there is no value.

    >>> round(within_layer_kl(0.5, 2, 10), 4)
    1.4384
    """
    if correlation > 1 - 1e-6:
        return None
    return -inputs / 2 * ((units - 1) * math.log1p(-correlation) + math.log1p((units - 1) * correlation))


def cross_layer_kl(correlation: float, units: int) -> float | None:
    """-(h / 2) ln(1 - r^2), where each of h shared units has one direction on either side, with correlation r.

    Independent weights give about 1/2. The sum over the pairs is all that the correlation adds if each layer's noise
    depends on the others' only through the layer that feeds it. Any other Gaussian with these correlations adds more.
    At r = 1 or -1 there is no value.

    >>> round(cross_layer_kl(0.5, 10), 4)
    1.4384
    """
    return None if abs(correlation) > 1 - 1e-9 else -units / 2 * math.log1p(-(correlation**2))
