"""From the records of single examples to findings: which classes are in trouble, why, and which examples show it."""
