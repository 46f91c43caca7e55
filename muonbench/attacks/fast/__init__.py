"""The suite `fast`: the race, and the searches that widen it."""
