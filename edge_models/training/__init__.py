"""The training loop, its objectives and backbone distillation."""
