"""The PyTorch networks: a backbone with ST-adapters, and one subclass of `Network` for each model family.

The attribute path of a parameter is its key in stored models and on the wire, as in `adapters.4.taps` or
`tower.blocks.0.gain1.factors`. So an `nn.Module` attribute that holds parameters, here and in
`backbones.vit`, can never be renamed.
"""
