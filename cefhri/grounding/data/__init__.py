"""Datasets of captions and questions, and their vocabularies."""
