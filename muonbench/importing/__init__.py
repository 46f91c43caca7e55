"""From anyone's model to a model folder."""
