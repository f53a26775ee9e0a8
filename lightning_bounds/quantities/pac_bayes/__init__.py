"""The PAC-Bayes certificate."""
