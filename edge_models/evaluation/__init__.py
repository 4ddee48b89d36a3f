"""Evaluating models on labelled clips and on untrimmed recordings."""
