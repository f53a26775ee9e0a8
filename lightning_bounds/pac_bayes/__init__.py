"""A PAC-Bayes certificate for one drawn network, and the checks on what it assumes."""
