"""The operations that a backend lacks, made of those that it has."""
