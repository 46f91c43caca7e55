"""The attack that sees a model's scores and no gradients, with a budget of queries for each image."""
