"""A ZenML pipeline that saves and loads a model with safetensors, straight to and from its artifact store."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, save_file
from zenml import pipeline, step
from zenml.materializers.base_materializer import BaseMaterializer


class LinearMaterializer(BaseMaterializer):
    ASSOCIATED_TYPES: ClassVar[tuple[type[Any], ...]] = (torch.nn.Linear,)

    def save(self, data: torch.nn.Linear) -> None:
        save_file(data.state_dict(), Path(self.uri, "model.safetensors"))

    def load(self, data_type: type[Any]) -> torch.nn.Linear:
        weights = load_file(Path(self.uri, "model.safetensors"))
        model = torch.nn.Linear(*reversed(weights["weight"].shape))
        model.load_state_dict(weights)
        return model


@step(output_materializers=LinearMaterializer)
def train() -> torch.nn.Linear:
    model = torch.nn.Linear(2048, 1024)
    torch.nn.init.ones_(model.weight)
    return model


@step
def evaluate(model: torch.nn.Linear) -> None:
    print("sum of weights:", int(model.weight.sum().item()))


@pipeline(enable_cache=False)
def train_and_evaluate() -> None:
    evaluate(train())


if __name__ == "__main__":
    train_and_evaluate()
