"""Log each epoch of a training run to MLflow, and then the robust accuracy of its best model.

    pip install mlflow
    python examples/log_to_mlflow.py
    mlflow ui

For Weights & Biases, call `wandb.log(numbers(row), step=row["epoch"])` in `log_epoch` instead.
"""

from typing import Any

import mlflow

import muonbench

OPTIONS = {"optimizer": "muon", "norms": "linf", "epochs": 2, "train_samples": 1024, "val_samples": 64}


def numbers(row: dict[str, Any]) -> dict[str, float]:
    """A row also has a table of the layers, and None for whatever its epoch did not measure."""
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def log_epoch(row: dict[str, Any]) -> None:
    mlflow.log_metrics(numbers(row), step=row["epoch"])


def main() -> None:
    with mlflow.start_run():
        mlflow.log_params(OPTIONS)
        run = muonbench.train("demo", out="checkpoints/logged", callbacks=[log_epoch], **OPTIONS)
        x, y = muonbench.load_dataset("fashion-mini", samples=50)
        result = muonbench.evaluate(run.best, x, y, {"linf": 0.1})
        mlflow.log_metrics({"test_clean": result.clean_accuracy, "test_linf": result.robust_accuracy["linf"]})


if __name__ == "__main__":
    main()
