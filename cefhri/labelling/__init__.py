"""The operator's labelling page, and the import and export of labels."""
