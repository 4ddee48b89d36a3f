"""The base class of modules whose parameters are read and written as named NumPy arrays."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from edge_models.errors import ModelError
from edge_models.schema import Array, Tensors


class TrainableModule(nn.Module):
    """A module that `training.loop.train_network` can train.

    Attributes:
        dtype: The precision of its large matrix products.
    """

    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `dtype`, which is disabled for float32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def set_parameters(self, tensors: Tensors) -> None:
        """Copy each of `tensors` into the parameter of the same name.

        Raises:
            ModelError: A tensor has no parameter of its name and shape.
        """
        parameters = dict(self.named_parameters())
        for name, array in tensors.items():
            if name not in parameters or parameters[name].shape != array.shape:
                raise ModelError(
                    f"The tensor {name} of shape {array.shape} does not fit this model.",
                    hint="Use weights that were trained with the same backbone, actions and recipe.",
                )
            parameters[name].data.copy_(torch.tensor(array))

    @contextmanager
    def override_parameters(self, tensors: Tensors, also_restore: Iterable[str] = ()) -> Iterator[None]:
        """Set `tensors` within the block, so that one backbone in memory serves many model versions.

        On exit, those parameters and the ones named in `also_restore` get their previous values back.
        """
        parameter_names = {name for name, _ in self.named_parameters()}
        original_tensors = self.get_parameter_arrays({*tensors, *also_restore} & parameter_names)
        try:
            self.set_parameters(tensors)
            yield
        finally:
            self.set_parameters(original_tensors)

    def get_parameter_arrays(self, names: Iterable[str]) -> Tensors:
        """Return float32 copies of the named parameters."""
        return {name: self.get_parameter(name).detach().float().cpu().numpy().copy() for name in names}

    def to_tensor(self, array: Array) -> Tensor:
        """Copy `array` to the module's device. A floating-point array becomes float32."""
        tensor = torch.tensor(array, device=self.device)
        return tensor.float() if tensor.is_floating_point() else tensor
