"""The closed-form head: linear discriminant analysis (LDA) and its calibration."""
