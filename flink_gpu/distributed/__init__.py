"""The ranks of a gang: what each is given, how they meet, and their collectives."""
